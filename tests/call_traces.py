"""The marks of a server's window, for traces that are written by hand. Times are in ms."""

from traces import own

from stepsight import markers


def on(thread, events):
    return [event | {"tid": thread} for event in events]


def window(first, count, end, **facts):
    return own(markers.facts_mark(markers.CALLS, first=first, count=count, **facts), 0) + own(markers.WINDOW_END, end)


def call(number, start, end=None, outcome=markers.DONE):
    begins = own(markers.EARLIER, 0, number=number) if start is None else own(f"{markers.CALL} f", start, number=number)
    return begins + ([] if end is None else own(outcome, end, number=number))


def runs(thread, number, start, end):
    return on(thread, own(markers.RUNS, start, number=number) + own(markers.RUNS, end))
