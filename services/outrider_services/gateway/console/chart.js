const MARGIN = { left: 36, right: 8, top: 14, bottom: 18 };

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10].map((digit) => digit * power).find((bound) => bound >= value);
}

// Points are {time, value}, with null for a gap. Marks are {time, label}. Times are in seconds.
export function drawChart(svg, points, marks, fixedTop) {
  const { width, height } = svg.getBoundingClientRect();
  const end = points.at(-1)?.time ?? 0;
  const span = 60 * Math.max(1, Math.ceil((end - (points[0]?.time ?? 0)) / 60));
  const top = fixedTop ?? roundUp(Math.max(10, ...points.map((point) => point.value ?? 0)));
  const x = (time) => width - MARGIN.right - ((end - time) / span) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => height - MARGIN.bottom - (value / top) * (height - MARGIN.top - MARGIN.bottom);

  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: "grid", x1: x(end - span), x2: x(end), y1: y(value), y2: y(value) }),
    shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, value),
  ]);
  const times = [
    shape("text", { x: x(end - span), y: height - 3 }, `${span / 60} min ago`),
    shape("text", { x: x(end), y: height - 3, "text-anchor": "end" }, "now"),
  ];
  const swaps = marks
    .filter((mark) => mark.time >= end - span)
    .flatMap((mark) => [
      shape("line", { class: "swap", x1: x(mark.time), x2: x(mark.time), y1: y(top), y2: y(0) }),
      shape("text", { class: "swap", x: x(mark.time), y: 10, "text-anchor": "end" }, mark.label),
    ]);
  const steps = points.map((point, index) => {
    if (point.value === null) return "";
    const place = `${x(point.time)},${y(point.value)}`;
    return (points[index - 1]?.value ?? null) === null ? `M${place}L${place}` : `L${place}`;
  });
  svg.replaceChildren(...grid, ...times, ...swaps, shape("path", { class: "series", d: steps.join("") }));
}
