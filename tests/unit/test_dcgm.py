"""Reading DCGM's pages and counters files."""

import base64
import csv
import io
import socket
import threading
import time
from pathlib import Path

import pytest
from exporters import OWN_PAGE, PUBLIC, SM, TENSOR, faults, reply, serving
from support import ROOT, wait_for

from stepsight import StepsightError
from stepsight.cli.doctor import checks as doctor
from stepsight.live.dcgm import page as dcgm_page
from stepsight.live.dcgm.counters_file import check, check_file, counters
from stepsight.live.dcgm.page import parse_page, read_page
from stepsight.live.dcgm.source import shown

NEXT_LINE = len(counters().splitlines()) + 1


def gpus(*lines):
    return parse_page("\n".join(lines), "page").gpus


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "2147483634", "140737488355330.000000", "9223372036854775794"])
def test_a_blank_value_is_null_with_a_reason(value):
    page = parse_page(f'{TENSOR}{{UUID="a"}} {value}\nDCGM_FI_PROF_PCIE_RX_BYTES{{UUID="a"}} 2147483634', "page")
    assert (page.gpus[0].tensor_active_pct, page.gpus[0].pcie_rx_bytes_per_s) == (None, 2147483634)
    assert any(f"{TENSOR} has no value" in note for note in page.notes)


def test_mig_instances_stay_apart_and_take_their_gpus_clock():
    page = parse_page(
        f'{TENSOR}{{gpu="0",UUID="a",GPU_I_PROFILE="3g.40gb",GPU_I_ID="2"}} 1.25\n'
        f'{TENSOR}{{gpu="0",UUID="a",GPU_I_ID="1",GPU_CI_ID="0"}} 0.75\n'
        f'{TENSOR}{{gpu="0",UUID="a",GPU_I_ID="1"}} 0.5\n'
        'DCGM_FI_DEV_SM_CLOCK{gpu="0",UUID="a"} 1410\n',
        "page",
    )
    assert [(gpu.gpu_instance, gpu.tensor_active_pct) for gpu in page.gpus] == [
        (None, None),
        (1, 50),
        (1, 75),
        (2, 125),
    ]
    assert {(gpu.uuid, gpu.sm_clock_mhz) for gpu in page.gpus} == {("a", 1410)}
    assert any("above 1" in note for note in page.notes)


def test_a_gpu_that_pods_share_is_listed_once_with_its_newest_value():
    found = gpus(
        TENSOR + '{UUID="a",instance="n1:9400",pod="new"} 2e-01 1700000060000',
        TENSOR + '{UUID="a",instance="n1:9400",pod="gone"} 0.9 1700000000000',
        TENSOR + '{UUID="b",instance="n2:9400"} 0.3 1700000000000',
        'DCGM_FI_DEV_CPU_UTIL_TOTAL{cpu="0"} 0.5',
    )
    assert [(gpu.host, gpu.uuid, gpu.tensor_active_pct) for gpu in found] == [
        ("n1:9400", "a", 20),
        ("n2:9400", "b", 30),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ("dcgm_fi_prof_pipe_tensor_active 0.25", "dcgm_gpu_utilization 91", "dcgm_sm_clock 2520"),
        ("DCGM_FI_PROF_TENSOR_UTIL_RATIO 0.25", "DCGM_FI_DEV_GPU_UTIL_RATIO 0.91", "DCGM_FI_DEV_SM_CLOCK_HERTZ 2.52e9"),
        ("DCGM_FI_PROF_TENSOR_UTIL_RATIO 0.25", "DCGM_FI_DEV_GPU_UTIL_RATIO 91", "DCGM_FI_DEV_SM_CLOCK 2520"),
    ],
)
def test_the_names_and_units_of_old_and_new_exporters(lines):
    (gpu,) = gpus(*(line.replace(" ", '{gpu="0", uuid="a"} ') for line in lines))
    assert (gpu.uuid, gpu.tensor_active_pct, gpu.utilization_pct, gpu.sm_clock_mhz) == ("a", 25, 91, 2520)


def test_a_page_saved_from_a_terminal():
    lines = [line for line in OWN_PAGE.read_text().splitlines() if not line.startswith("#")]
    coloured = "\r\n    ".join(lines).replace("PROF", "\x1b[01;31m\x1b[KPROF\x1b[m\x1b[K")
    meter = "\ufeff$ curl node1:9400/metrics | grep DCGM\r\n  % Total\r\n\r100  4154    0 --:--:--  811k"
    Path("page").write_bytes(f'{meter}{coloured}\r\n{SM}{{gpu="1",UU\r\n$ '.encode())
    page = read_page("page")
    assert page.gpus == read_page(str(OWN_PAGE)).gpus
    assert ["cut off" in note for note in page.notes] == [True]


def test_a_login_is_sent_past_any_proxy_but_never_shown_or_redirected(token, monkeypatch):
    seen = []

    def refuse(request):
        seen.append((request.path, request.headers["Authorization"]))
        reply(request, status=401)

    def redirect(request):
        seen.append((request.path, request.headers["Authorization"]))
        reply(request, status=302, Location=f"http://{other}/moved")

    with serving(refuse) as other, serving(redirect) as address:
        monkeypatch.setenv("http_proxy", f"http://{other}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(StepsightError, match=f"^http://{address}: .*401") as caught:
            read_page(f"http://me:{token}%40@{address}?key={token}")
    login = base64.b64encode(f"me:{token}@".encode()).decode()
    assert seen == [(f"/metrics?key={token}", f"Basic {login}"), ("/moved", None)]
    assert token not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["http://u:SECRET@h/m", "u:SECRET@h:9400", "http://u:a/SECRET#@h", "http://h?t=a@SECRET", "u:SECRET@h/m"]
)
def test_a_url_is_shown_without_its_secrets(url):
    assert "SECRET" not in shown(url)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nHeader: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_server_that_drips_is_left_and_no_thread_stays(start):
    def drip(request):
        request.wfile.write(start)
        while True:
            time.sleep(0.02)
            request.wfile.write(b"x")

    with serving(drip) as address:
        with pytest.raises(StepsightError, match=r"within 0\.3 s"):
            read_page(address, timeout_s=0.3)
        wait_for(lambda: "stepsight-dcgm" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda request: reply(request, status=404), "status 404"),
        (lambda request: reply(request), "it is empty"),
        (lambda request: reply(request, b"<html>GPU Exporter</html>"), "/metrics page"),
        (lambda request: reply(request, b"#" * 2**21), "limit of 1 MiB"),
        (lambda request: reply(request, OWN_PAGE.read_bytes(), **{"Content-Length": 99999}), "cut short"),
        (lambda request: request.wfile.write(b"hello\n"), "not HTTP"),
    ],
)
def test_a_bad_answer_names_its_cause(answer, cause, monkeypatch):
    monkeypatch.setattr(dcgm_page, "MAX_PAGE_MIB", 1)
    with serving(answer) as address, pytest.raises(StepsightError, match=cause):
        read_page(address)


def test_a_port_with_no_exporter():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(StepsightError, match="refused"):
            read_page(f"127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize(
    ("line", "cause", "mended"),
    [
        ("DCGM_FI_DEV_FB_USED, gauge, Used, in MiB", "has 4", 'DCGM_FI_DEV_FB_USED, gauge,"Used, in MiB"'),
        ('DCGM_FI_DEV_FB_USED, gauge, "Used, in MiB"', "quote", 'DCGM_FI_DEV_FB_USED, gauge,"Used, in MiB"'),
        ('DCGM_FI_DEV_FB_USED, gauge, In "use"', "quote", 'DCGM_FI_DEV_FB_USED, gauge,"In ""use"""'),
        ("DCGM_FI_DEV_FB_USED, gauge", "has 2", "DCGM_FI_DEV_FB_USED, gauge,"),
        ("DCGM_FI_DEV_FB_USED gauge In use", "has 1", "DCGM_FI_DEV_FB_USED, gauge, In use"),
        ("DCGM_FI_DEV_FB_USED,\tgauge, Used", "tab", "DCGM_FI_DEV_FB_USED, gauge, Used"),
        ("Used,gauge,DCGM_FI_DEV_FB_USED", "order", "DCGM_FI_DEV_FB_USED, gauge, Used"),
        ("DCGM_FI_DEV_FB_USED, guage, Used", "no type 'guage'", "DCGM_FI_DEV_FB_USED, gauge, Used"),
        ("DCGM_FI_DEV_FB_USED, histogram, Used", "Newer exporters", "DCGM_FI_DEV_FB_USED, gauge, Used"),
        ("DCGM_FI_DEV_XID_ERRORS, Counter, Xid", "lower case", "DCGM_FI_DEV_XID_ERRORS, counter, Xid"),
        ("dcgm_fi_dev_fb_used, gauge, Used", "Did you mean", "DCGM_FI_DEV_FB_USED, gauge, Used"),
        ("DCGM_FI_DEV_GPU_TMP, gauge, Heat", "Did you mean", "DCGM_FI_DEV_GPU_TEMP, gauge, Heat"),
        ("DCGM_FI_DEV_BANANAS, gauge, Fruit", "not a DCGM field", "# DCGM_FI_DEV_BANANAS, gauge, Fruit"),
        ("  # Memory", "first character", "# Memory,,"),
        (f"{SM}, gauge, Again", "on line 4 already", ""),
        ("field,type,help", "header", ""),
        (",,", "looks empty", ""),
        ("  ", "looks empty", ""),
    ],
)
def test_a_faulty_line_is_named_and_mended(line, cause, mended):
    report = check(f"{counters()}{line}\n")
    ((number, message),) = faults(report)
    assert (number, cause in message) == (NEXT_LINE, True)
    assert report.mended.removeprefix(counters()).strip() == mended
    assert (check(report.mended).problems, check(report.mended).mended) == ([], report.mended)


@pytest.mark.parametrize("slip", ["DCGM_FI_PROF_TENSOR_ACTIVE", "DCGM_FI_DEV_PIPE_TENSOR_ACTIVE", TENSOR[:-1]])
def test_a_slip_in_a_wanted_field_is_corrected(slip):
    report = check(counters().replace(TENSOR, slip))
    assert ([number for number, _ in faults(report)], report.mended) == ([3], counters())


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        ("DCGM_FI_PROF_NVLINK_L17_TX_BYTES, gauge, Sent", False),
        ('"DCGM_EXP_XID_ERRORS_COUNT","gauge","Xids, lately"', False),
        ("dcgm_gpu_temp ,  gauge,", False),
        ("DCGM_FI_DEV_NVSWITCH_VOLTAGE_MVOLT, gauge, Of a family that is listed in part", True),
        ("DCGM_FI_DEV_FB_USED_RATIO, gauge, Perhaps from a later DCGM", True),
        ("DCGM_FI_DRIVER_VERSION, label, Driver", True),
        ("# No commas", True),
    ],
)
def test_what_an_exporter_may_take_is_no_fault(line, warned):
    report = check(f"{counters()}{line}\n".replace("\n", "\r\n"))
    assert [problem[:2] for problem in report.problems] == [(NEXT_LINE, "warning")] * warned


def resaved(text, width=4, **dialect):
    saved = io.StringIO()
    csv.writer(saved, **dialect).writerows(row + [""] * (width - len(row)) for row in csv.reader(text.splitlines()))
    return saved.getvalue()


@pytest.mark.parametrize(
    "source", [ROOT / "integrations/dcgm/counters.csv", *PUBLIC.glob("*.csv")], ids=lambda p: p.stem
)
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: "\ufeff" + text, "byte-order mark"),
        (lambda text: text.replace("\n", "\r"), "carriage return"),
        (lambda text: "GPU counters\n\n" + text, "title"),
        (lambda text: "sep=;\n" + resaved(text, delimiter=";"), "semicolons"),
        (lambda text: resaved(text, delimiter="\t"), "tabs"),
        (lambda text: resaved(text, 5), "has 5"),
        (lambda text: resaved(text, 3, quoting=csv.QUOTE_ALL), "first character"),
        (lambda text: "".join(f'"{line}"\n' for line in text.splitlines()), "has 1"),
    ],
)
def test_a_spreadsheets_form_is_reported_and_mends_to_the_same_file(source, save, cause):
    Path("saved.csv").write_bytes(save(source.read_text()).encode())
    report, clean = check_file("saved.csv"), check_file(str(source))
    assert any(number and cause in message for number, message in faults(report))
    assert (report.mended, report.missing) == (clean.mended, clean.missing)


@pytest.mark.parametrize(
    ("support", "url", "status", "said"),
    [
        ({"H100": True}, "", "ok", "GPM"),
        ({"H100": True, "T4": False}, "", "warn", "No source on T4:"),
        ({"T4": False}, "http://me:secret@node1:9400", "ok", "at http://node1:9400 "),
        ({}, "", "warn", "no GPU"),
    ],
)
def test_doctor_says_whether_live_counters_have_a_source(support, url, status, said, monkeypatch):
    monkeypatch.setattr(doctor.nvml, "gpm_support", lambda: support)
    monkeypatch.setenv("STEPSIGHT_DCGM_URL", url)
    found = doctor.live_check()
    assert (found.status, said in found.found, "dcgm_url=" in found.remedy) == (status, True, status == "warn")
