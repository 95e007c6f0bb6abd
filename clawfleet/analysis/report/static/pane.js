// One run's episode: its facts, images, map, and the text of one moment.
"use strict";

function passage({ title, fields, alert }) {
  const rows = fields.map(([name, text]) =>
    html("div", {}, name ? html("dt", {}, name) : null, html("dd", { dir: "auto" }, text)));
  return html("section", { class: alert ? "passage alert" : "passage" }, html("h4", {}, title), html("dl", {}, rows));
}

function facts(list, row) {
  const shown = list.columns.flatMap((column, at) => {
    const value = row.values[at];
    if (!column.fact || value === null || (!column.listed && !value)) return [];
    const tone = column.kind === "flag" ? (value ? "good" : "bad") : "";
    return html("div", {}, html("dt", {}, column.title), html("dd", { class: tone }, wording(column, value)));
  });
  return html("dl", { class: "facts" }, shown);
}

function drawPane(list, { row, detail, images }, frame, seek) {
  const { moments } = detail;
  const run = list.runs[row.run];
  const map = pointsOf(detail).length ? drawMap(detail, frame, seek) : null;
  const pictures = html("div", { class: "pictures" });
  const text = html("div", { class: "moment" });
  const ticks = moments.map(({ title, good, bad }, at) => {
    const tone = bad.length ? "bad" : good.length ? "good" : "";
    const tick = html("span", { class: tone, title: [`${at}: ${title}`, ...good, ...bad].join(" · ") });
    tick.onclick = () => seek(at);
    return tick;
  });
  pictures.hidden = !images.some((set) => set.length);

  function show(wanted) {
    if (!moments.length) return;
    const at = Math.min(wanted, moments.length - 1);
    const { title, good, bad, passages } = moments[at];
    const tags = (names, tone) => names.map((name) => html("span", { class: `tag ${tone}` }, name));
    const sources = images[at].map((src) => html("img", { src, alt: `${detail.unit} ${at}`, decoding: "sync" }));
    pictures.replaceChildren(...(sources.length ? sources : [html("p", { class: "note" }, "No image was kept.")]));
    text.replaceChildren(
      html("h3", {}, html("small", {}, `${detail.unit} ${at}`), html("bdi", {}, title),
        tags(good, "good"), tags(bad, "bad"), tags(wanted > at ? ["has ended"] : [], "")),
      html("div", { class: "passages" }, passages.map(passage)));
    ticks.forEach((tick, index) => tick.classList.toggle("now", index === at));
    map?.show(at);
  }

  const node = html("article", { class: `card pane series-${run.series % 10}` },
    html("h2", {}, runLabel(run, true)),
    facts(list, row),
    detail.note ? html("p", { class: "warnings" }, detail.note) : null,
    html("div", { class: "views" }, pictures, map?.node ?? null),
    html("div", { class: "ticks" }, ticks),
    text,
    html("div", { class: "passages" }, detail.passages.map(passage)));
  return { node, show };
}
