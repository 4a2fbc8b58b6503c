// Zooming, panning and tooltips. Times are nanoseconds. Names are users' text: they only ever become textContent.
document.querySelectorAll(".stepsight [data-timeline]:not([data-ready])").forEach((section) => {
  section.dataset.ready = "";
  const { lanes, labels, length_ms, of } = JSON.parse(section.dataset.timeline);
  const find = (selector) => section.querySelector(selector);
  const area = find(".timeline"), axis = find(".axis"), tip = find(".tip");
  const tracks = [...section.querySelectorAll(".track")];
  const whole = Math.max(length_ms * 1e6, 1), narrowest = Math.min(whole, 1000);
  const KINDS = { tensor: "uses tensor cores", other: "no tensor cores", unknown: "tensor-core use unknown" };
  const MANY = { range: "ranges", copy: "copies", idle: "idle gaps" };
  const NAMED_FROM_PX = 44, REACH_PX = 3, SCROLL_REST_MS = 400;
  let from = 0, span = whole, dragged = null, scrolledAt = -Infinity;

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
    track.querySelector(".names").replaceChildren(...names);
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

  const across = (event) => (event.clientX - axis.getBoundingClientRect().left) / axis.clientWidth;

  // The span under the pointer, or the nearest within reach.
  function pointedAt(event) {
    const track = event.target.closest(".track");
    if (!track) return null;
    const lane = lanes[tracks.indexOf(track)], box = track.getBoundingClientRect(), at = from + across(event) * span;
    const row = Math.floor(((event.clientY - box.top) / box.height) * track.style.getPropertyValue("--rows"));
    let best = null, nearest = (REACH_PX * span) / box.width;
    lane.start_ns.forEach((start, index) => {
      const distance = Math.max(start - at, at - start - lane.length_ns[index], 0);
      if (lane.row[index] === row && distance <= nearest) [best, nearest] = [{ lane, index }, distance];
    });
    return best;
  }

  function describe(event) {
    const found = pointedAt(event);
    tip.hidden = !found;
    if (!found) return;
    const { lane, index } = found, { kind, foreign, bytes } = labels[lane.label[index]], length = lane.length_ns[index];
    const [size, unit] = bytes >= 2 ** 20 ? [2 ** 20, "MiB"] : bytes >= 2 ** 10 ? [2 ** 10, "KiB"] : [1, "B"];
    const facts = [
      `${time(length)}${lane.count[index] > 1 ? " in all" : ""}, at ${(lane.start_ns[index] / 1e6).toFixed(3)} ms`,
      bytes && `${Number((bytes / size).toFixed(1))} ${unit} at ${(bytes / length).toFixed(1)} GB/s`,
      KINDS[kind],
      foreign && kind !== "range" && `launched outside this ${of}`,
    ];
    tip.replaceChildren(element("b", nameOf(lane, index)), ...facts.filter(Boolean).map((fact) => element("small", fact)));
    const box = area.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
    const fitsBelow = event.clientY + 16 + tip.offsetHeight < window.innerHeight;
    tip.style.left = `${Math.max(Math.min(x + 12, box.width - tip.offsetWidth), 0)}px`;
    tip.style.top = `${fitsBelow ? y + 16 : y - 10 - tip.offsetHeight}px`;
  }

  const actions = {
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    "0": () => show(0, whole),
    ArrowLeft: () => show(from - span / 4, span),
    ArrowRight: () => show(from + span / 4, span),
  };
  for (const button of section.querySelectorAll("[data-key]")) button.addEventListener("click", actions[button.dataset.key]);
  for (const controls of section.querySelectorAll(".controls")) controls.hidden = false;
  section.addEventListener("keydown", (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation(); // A notebook has its own use for these keys.
    actions[event.key]();
  });

  // The wheel is left to the page while that is scrolling, and where there is nothing to zoom out of.
  document.addEventListener("scroll", (event) => (scrolledAt = event.timeStamp), { capture: true, passive: true });
  area.addEventListener("wheel", (event) => {
    const pixels = event.deltaMode ? 30 : 1, sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (event.timeStamp - scrolledAt < SCROLL_REST_MS || across(event) < 0) return;
    if (span === whole && !event.ctrlKey && (sideways || event.deltaY > 0)) return;
    event.preventDefault();
    if (sideways) show(from + (event.deltaX * pixels * span) / axis.clientWidth, span);
    else zoom(Math.exp(-event.deltaY * pixels * 0.004), across(event));
  }, { passive: false });

  area.addEventListener("pointerdown", (event) => {
    dragged = event.button ? null : { at: across(event), from };
    describe(event);
  });
  area.addEventListener("pointermove", (event) => {
    if (!event.buttons) dragged = null;
    if (dragged && span < whole) show(dragged.from - (across(event) - dragged.at) * span, span);
    else describe(event);
  });
  area.addEventListener("pointerleave", (event) => (tip.hidden ||= event.pointerType === "mouse"));
  area.addEventListener("dblclick", (event) => {
    const found = pointedAt(event), length = found && found.lane.length_ns[found.index];
    if (found && length * 1.5 < span) show(found.lane.start_ns[found.index] - length * 0.1, length * 1.2);
    else zoom(2, across(event));
  });
  new ResizeObserver(() => show(from, span)).observe(section);
  show(0, whole);
});
