// From a layer to its operators, and from an operator to its kernels and layers, and from a kernel to its counters.
// These are buttons, since an address with # would leave a sandboxed frame, and two reports in a notebook would share
// their ids.
document.querySelectorAll(".stepsight-report:not([data-linked])").forEach((report) => {
  report.dataset.linked = "";
  const places = new Map([...report.querySelectorAll("[data-place]")].map((each) => [each.dataset.place, each]));

  function go(place) {
    for (let around = place.closest("details"); around; around = around.parentElement.closest("details")) {
      around.open = true;
    }
    place.dispatchEvent(new Event("reveal", { bubbles: true }));
    report.querySelector(".reached")?.classList.remove("reached");
    const reached = place.closest("tr") ?? place;
    reached.classList.add("reached");
    place.focus({ preventScroll: true });
    reached.scrollIntoView({ block: reached.offsetHeight < window.innerHeight ? "center" : "start" });
  }

  for (const link of report.querySelectorAll("[data-link]")) {
    const place = places.get(link.dataset.link);
    if (!place) continue;
    link.addEventListener("click", () => go(place));
    if (link instanceof SVGElement) continue;
    const button = document.createElement("button");
    button.type = "button";
    button.append(...link.childNodes);
    link.append(button);
  }
});
