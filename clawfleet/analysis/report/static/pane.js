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
    const text = wording(column, value);
    const tone = column.kind === "flag" ? (value ? "good" : "bad") : "";
    const meaning = column.kind === "choice" && list.meanings.get(text);
    return html("div", meaning ? { class: "wide" } : {},
      html("dt", {}, explained(list, column.title)),
      html("dd", { class: tone }, text, meaning ? html("small", {}, ` ${meaning}`) : null));
  });
  return html("dl", { class: "facts" }, shown);
}

// A pane has three parts. On a phone, two runs' `glance` parts come first, so that both fit on one screen.
function drawPane(list, { row, detail, images }, frame, seek) {
  const { moments } = detail;
  const run = list.runs[row.run];
  const map = pointsOf(detail).length ? drawMap(detail, frame, seek) : null;
  const timeline = drawTimeline(detail, seek);
  const pictures = html("div", { class: "pictures" });
  const action = html("bdi");
  const text = html("div", { class: "moment", tabindex: -1 });
  pictures.hidden = !images.some((set) => set.length);

  function show(wanted) {
    if (!moments.length) return;
    const at = Math.min(wanted, moments.length - 1);
    const { title, passages } = moments[at];
    const tags = [...tagsOf(moments[at]), ...(wanted > at ? [["", "has ended"]] : [])];
    const sources = images[at].map((src) => html("img", { src, alt: `${detail.unit} ${at}`, decoding: "sync" }));
    pictures.replaceChildren(...(sources.length ? sources : [html("p", { class: "note" }, "No image was kept.")]));
    action.textContent = wanted > at ? `Ended at ${detail.unit.toLowerCase()} ${at}` : title;
    if (text.contains(document.activeElement)) text.focus({ preventScroll: true }); // a long text can have the focus
    text.replaceChildren(
      html("h3", {}, html("small", {}, `${detail.unit} ${at}`), html("bdi", {}, title),
        tags.map(([kind, words]) => html("span", { class: `tag event-${kind}` }, words))),
      html("div", { class: "passages" }, passages.map(passage)));
    timeline.show(at);
    map?.show(at);
  }

  const node = html("article", { class: `pane series-${run.series % 10}` },
    html("div", { class: "outcome" },
      html("h2", {}, runLabel(list, run, true)),
      facts(list, row),
      detail.note ? html("p", { class: "warnings" }, detail.note) : null),
    html("div", { class: "glance" },
      html("p", { class: "caption" }, runLabel(list, run), action),
      html("div", { class: "views" }, pictures, map?.node ?? null),
      timeline.node),
    html("div", { class: "account" }, text, html("div", { class: "passages" }, detail.passages.map(passage))));
  return { node, show, moments };
}
