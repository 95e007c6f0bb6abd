// Draws an episode's map, seen from above, in metres.
"use strict";

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const pointsOf = (detail) => [
  ...detail.shapes.flatMap((shape) => shape.corners),
  ...detail.moments.flatMap((moment) => (moment.place ? [moment.place, ...moment.path] : [])),
];

// The bounds shared by all the maps on the page, so that they can be compared.
function frameOf(details) {
  const points = details.flatMap(pointsOf).filter((point) => point.every(Number.isFinite));
  const [[x, width], [y, height]] = [0, 1].map((axis) => {
    const low = points.reduce((least, point) => Math.min(least, point[axis]), Infinity);
    const high = points.reduce((most, point) => Math.max(most, point[axis]), -Infinity);
    const size = Math.max(high - low + 1, 4);
    return [(low + high - size) / 2, size];
  });
  return { x, y, width, height };
}

function drawMap(detail, frame, seek) {
  const unit = Math.max(frame.width / 1.4, frame.height) / 100; // markers keep their size on the screen
  const line = (moments) => moments.flatMap((moment) => (moment.place ? [moment.place, ...moment.path] : [])).join(" ");
  const dot = (kind, [cx, cy], size) => svg("circle", { class: kind, cx, cy, r: size * unit });
  const placed = [...detail.moments.entries()].filter(([, moment]) => moment.place);
  const travelled = svg("polyline", { class: "travelled" });
  const body = svg("g", { class: "body" },
    svg("path", { class: "gaze", d: "M0 0L11 -7A13 13 0 0 1 11 7Z" }), svg("circle", { r: 2.2 }));
  const metres = 10 ** Math.floor(Math.log10(frame.width / 4));
  const bottom = frame.y + frame.height + 3 * unit;

  const node = svg("svg",
    { class: "map", role: "img", "aria-label": "Map", viewBox: [frame.x, frame.y, frame.width, frame.height + 6 * unit].join(" ") },
    detail.shapes.map(({ kind, corners, name }) =>
      svg("polygon", { class: kind, points: corners.join(" ") }, name ? svg("title", {}, name) : null)),
    svg("polyline", { class: "route", points: line(detail.moments) }),
    travelled,
    placed.slice(0, 1).map(([, moment]) => dot("start", moment.place, 1.5)),
    body,
    detail.moments.flatMap((moment) => moment.hits.map((place) => dot("hit", place, 1.1))),
    svg("path", { class: "ruler", d: `M${frame.x + 0.5} ${bottom}h${metres}` }),
    svg("g", { transform: `translate(${frame.x + 0.5 + metres} ${bottom}) scale(${unit / 4})` },
      svg("text", { x: 6, y: 5 }, `${metres} m`)));

  node.onclick = ({ clientX, clientY }) => {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(node.getScreenCTM().inverse());
    const far = ([, { place }]) => Math.hypot(place[0] - x, place[1] - y);
    if (placed.length) seek(placed.reduce((best, other) => (far(other) < far(best) ? other : best))[0]);
  };

  function show(at) {
    const { place, facing } = detail.moments[at];
    body.style.display = place ? "" : "none";
    if (!place) return;
    travelled.setAttribute("points", `${line(detail.moments.slice(0, at))} ${place}`);
    body.firstChild.style.display = facing ? "" : "none";
    const degrees = facing ? (Math.atan2(facing[1], facing[0]) * 180) / Math.PI : 0;
    body.setAttribute("transform", `translate(${place}) rotate(${degrees}) scale(${unit})`);
  }

  const kinds = { start: "start", route: "path", hit: "collision", target: "target", loose: "loose object" };
  const legend = Object.entries(kinds).filter(([kind]) => node.querySelector(`.${kind}`));
  const caption = html("figcaption", {}, legend.map(([kind, words]) => html("span", { class: `of-${kind}` }, words)));
  return { node: html("figure", { class: "chart" }, node, caption), show };
}
