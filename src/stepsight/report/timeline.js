// Zooming, panning, selecting and tooltips. Times are nanoseconds. Names are users' text: they only ever become textContent.
document.querySelectorAll(".stepsight [data-timeline]:not([data-ready])").forEach((section) => {
  section.dataset.ready = "";
  const { lanes, labels, length_ms, of } = JSON.parse(section.dataset.timeline);
  const find = (selector) => section.querySelector(selector);
  const area = find(".timeline"), axis = find(".axis"), tip = find(".tip"), readout = find(".selection");
  const tracks = [...section.querySelectorAll(".track")];
  const whole = Math.max(length_ms * 1e6, 1), narrowest = Math.min(whole, 1000);
  const KINDS = { tensor: "uses tensor cores", other: "no tensor cores", unknown: "tensor-core use unknown" };
  const MANY = { range: "ranges", copy: "copies", idle: "idle gaps" };
  const NAMED_FROM_PX = 44, REACH_PX = 3;
  let from = 0, span = whole, dragged = null;
  let selected = null; // A span, which is { lane, index }.

  function element(tag, text, style = "") {
    const made = document.createElement(tag);
    made.textContent = text;
    made.style.cssText = style;
    return made;
  }

  function time(ns) {
    const [size, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
    return `${Number((ns / size).toPrecision(3))} ${unit}`;
  }

  function nameOf(lane, index) {
    const { name, kind } = labels[lane.label[index]], count = lane.count[index];
    if (count === 1) return name;
    return name && kind !== "idle" ? `${count} × ${name}` : `${count} ${MANY[kind] || "kernels"}`;
  }

  function drawAxis(width) {
    const rough = (span / width) * 80, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
    const decimals = Math.max(0, 6 - Math.floor(Math.log10(step) + 1e-9)), ticks = [];
    for (let tick = Math.ceil(from / step); (tick + 0.5) * step < from + span; tick++) {
      const left = ((tick * step - from) / span) * width;
      ticks.push(element("span", `${((tick * step) / 1e6).toFixed(decimals)} ms`, `left:${left}px`));
    }
    axis.replaceChildren(...ticks);
  }

  function drawLane(lane, track, width) {
    const scale = width / span, lines = {}, names = [];
    lane.start_ns.forEach((start, index) => {
      const left = Math.max((start - from) * scale, 0);
      const size = Math.min((start + lane.length_ns[index] - from) * scale, width) - left;
      if (size <= 0) return;
      const { kind, foreign } = labels[lane.label[index]], style = kind + (foreign ? " foreign" : "");
      // A hairline parts long neighbours. A lone short span is widened until it shows, and a crowd of them is not.
      const room = ((lane.start_ns[index + 1] ?? Infinity) - start) * scale;
      const drawn = size > 4 ? size - 0.6 : kind !== "idle" && room > 6 ? Math.max(size, 1) : size;
      lines[style] = `${lines[style] || ""}M${(left * 100) / width} ${lane.row[index]}.5h${(drawn * 100) / width}`;
      if (size < NAMED_FROM_PX) return;
      const text = kind === "idle" ? `idle ${time(lane.length_ns[index])}` : nameOf(lane, index);
      names.push(element("span", text, `left:${left}px;width:${size}px;--row:${lane.row[index]}`));
      if (kind === "range" || foreign) names.at(-1).className = "plain";
    });
    for (const path of track.querySelectorAll("path")) path.setAttribute("d", lines[path.getAttribute("class")] || "");
    if (selected?.lane === lane) names.push(outline(selected, scale));
    track.querySelector(".names").replaceChildren(...names);
  }

  function outline({ lane, index }, scale) {
    const left = Math.max((lane.start_ns[index] - from) * scale, -9);
    const right = Math.min((lane.start_ns[index] + lane.length_ns[index] - from) * scale, span * scale + 9);
    const made = element("mark", "", `left:${left}px;width:${right - left}px;--row:${lane.row[index]}`);
    made.hidden = right < left;
    return made;
  }

  function show(start, length) {
    span = Math.min(Math.max(length, narrowest), whole);
    from = Math.min(Math.max(start, 0), whole - span);
    tip.hidden = true;
    area.classList.toggle("zoomed", span < whole);
    find(".range-shown").textContent = `${time(span)} shown`;
    const width = axis.clientWidth;
    if (!width) return;
    drawAxis(width);
    lanes.forEach((lane, index) => drawLane(lane, tracks[index], width));
  }

  function zoom(factor, about = 0.5) {
    const length = Math.min(Math.max(span / factor, narrowest), whole);
    show(from + about * (span - length), length);
  }

  function zoomTo({ lane, index }) {
    const length = Math.max(lane.length_ns[index] * 1.2, narrowest);
    show(lane.start_ns[index] - (length - lane.length_ns[index]) / 2, length);
  }

  const across = (event) => (event.clientX - axis.getBoundingClientRect().left) / axis.clientWidth;
  const distance = (lane, index, at) => Math.max(lane.start_ns[index] - at, at - lane.start_ns[index] - lane.length_ns[index], 0);

  // Of a lane's spans that `counts` accepts, the nearest to a moment.
  function nearest(lane, at, counts = () => true) {
    let best = null;
    for (const index of lane.start_ns.keys()) {
      if (counts(index) && (!best || distance(lane, index, at) < distance(lane, best.index, at))) best = { lane, index };
    }
    return best;
  }

  // The span under the pointer, or the nearest within reach.
  function pointedAt(event) {
    const track = document.elementFromPoint(event.clientX, event.clientY)?.closest(".track");
    const lane = lanes[tracks.indexOf(track)];
    if (!lane) return null;
    const box = track.getBoundingClientRect(), at = from + across(event) * span, reach = (REACH_PX * span) / box.width;
    const row = Math.floor(((event.clientY - box.top) / box.height) * track.style.getPropertyValue("--rows"));
    return nearest(lane, at, (index) => lane.row[index] === row && distance(lane, index, at) <= reach);
  }

  function description({ lane, index }) {
    const { kind, foreign, bytes } = labels[lane.label[index]], length = lane.length_ns[index];
    const [size, unit] = bytes >= 2 ** 20 ? [2 ** 20, "MiB"] : bytes >= 2 ** 10 ? [2 ** 10, "KiB"] : [1, "B"];
    const facts = [
      `${time(length)}${lane.count[index] > 1 ? " in all" : ""}, at ${(lane.start_ns[index] / 1e6).toFixed(3)} ms`,
      bytes && `${Number((bytes / size).toFixed(1))} ${unit} at ${(bytes / length).toFixed(1)} GB/s`,
      KINDS[kind],
      foreign && kind !== "range" && `launched outside this ${of}`,
    ];
    return [element("b", nameOf(lane, index)), ...facts.filter(Boolean).map((fact) => element("small", fact))];
  }

  function showTip(event) {
    const found = pointedAt(event);
    tip.hidden = !found;
    if (!found) return;
    tip.replaceChildren(...description(found));
    const box = area.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
    const fitsBelow = event.clientY + 16 + tip.offsetHeight < window.innerHeight;
    tip.style.left = `${Math.max(Math.min(x + 12, box.width - tip.offsetWidth), 0)}px`;
    tip.style.top = `${fitsBelow ? y + 16 : y - 10 - tip.offsetHeight}px`;
  }

  // Outline a span and describe it under the timeline, which pans to it if it is out of sight. null selects none.
  function select(found) {
    selected = found;
    readout.replaceChildren(...(found ? description(found) : []));
    const isInSight = !found || distance(found.lane, found.index, from + span / 2) < span / 2;
    show(isInSight ? from : found.lane.start_ns[found.index] - span / 4, span);
  }

  // The keys begin at the first kernel in sight that is the step's own.
  function selectFirst() {
    const lane = lanes.find((each) => each.name === "kernels") ?? lanes[0];
    if (lane) select(nearest(lane, from, (index) => !labels[lane.label[index]].foreign) ?? nearest(lane, from));
  }

  function selectAlong(steps) {
    const { lane, index } = selected;
    select({ lane, index: Math.min(Math.max(index + steps, 0), lane.start_ns.length - 1) });
  }

  function selectAcross(steps) {
    const { lane, index } = selected, filled = lanes.filter((each) => each.start_ns.length);
    const next = filled[filled.indexOf(lane) + steps];
    if (next) select(nearest(next, Math.max(lane.start_ns[index], from) + 1));
  }

  // Where the selected span is in sight, it keeps its place.
  function zoomByKey(factor) {
    const about = selected && (selected.lane.start_ns[selected.index] - from) / span;
    zoom(factor, selected && about >= 0 && about <= 1 ? about : 0.5);
  }

  const viewKeys = {
    "+": () => zoomByKey(2),
    "=": () => zoomByKey(2),
    "-": () => zoomByKey(0.5),
    "0": () => show(0, whole),
    ArrowLeft: () => show(from - span / 4, span),
    ArrowRight: () => show(from + span / 4, span),
  };
  const selectionKeys = {
    ArrowLeft: () => selectAlong(-1),
    ArrowRight: () => selectAlong(1),
    ArrowUp: () => selectAcross(-1),
    ArrowDown: () => selectAcross(1),
    Home: () => selectAlong(-Infinity),
    End: () => selectAlong(Infinity),
    Enter: () => zoomTo(selected),
  };
  for (const button of section.querySelectorAll("[data-key]")) button.addEventListener("click", viewKeys[button.dataset.key]);
  for (const controls of section.querySelectorAll(".controls")) controls.hidden = false;
  area.addEventListener("focus", () => {
    if (!selected && area.matches(":focus-visible")) selectFirst();
  });
  section.addEventListener("keydown", (event) => {
    let action = viewKeys[event.key];
    if (event.target === area && !event.shiftKey && selectionKeys[event.key]) {
      action = selected ? selectionKeys[event.key] : selectFirst;
    }
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation(); // A notebook has its own use for these keys.
    action();
  });

  // Scrolling up and down is always the page's. A pinch arrives as the wheel with Ctrl.
  area.addEventListener("wheel", (event) => {
    const pixels = event.deltaMode ? 30 : 1, zooms = event.ctrlKey || event.metaKey;
    const pans = span < whole && Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!zooms && !pans) return;
    event.preventDefault();
    if (zooms) zoom(Math.exp(-event.deltaY * pixels * 0.004), Math.max(across(event), 0));
    else show(from + (event.deltaX * pixels * span) / axis.clientWidth, span);
  }, { passive: false });

  area.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    dragged = { x: event.clientX, from };
    area.setPointerCapture(event.pointerId); // The drag goes on wherever the pointer goes.
  });
  area.addEventListener("pointermove", (event) => {
    if (dragged) show(dragged.from - ((event.clientX - dragged.x) / axis.clientWidth) * span, span);
    else showTip(event);
  });
  area.addEventListener("pointerup", (event) => {
    if (dragged && Math.abs(event.clientX - dragged.x) <= REACH_PX) select(pointedAt(event));
  });
  area.addEventListener("lostpointercapture", () => (dragged = null));
  area.addEventListener("pointerleave", () => (tip.hidden = true));
  area.addEventListener("dblclick", (event) => {
    const found = pointedAt(event);
    if (found && found.lane.length_ns[found.index] * 1.5 < span) zoomTo(found);
    else zoom(2, across(event));
  });
  new ResizeObserver(() => show(from, span)).observe(section);
  show(0, whole);
});
