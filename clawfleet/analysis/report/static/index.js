// The episode list. The address is #PLACE?QUERY: a part of the page, and the list's filter, order and page. The
// header's links carry the query too, so that every entry in the browser's history has it.
"use strict";

const PAGE = 25;
const AGAINST = "Against baseline";

function startList(list) {
  let query = new URLSearchParams();
  const controls = new Map();
  const links = new Map(); // of the rows on the page
  const places = [...document.querySelectorAll(".top a")].map((link) => [link, link.hash.slice(1) || "top"]);
  const listed = [...list.columns.entries()].filter(([, column]) => column.listed);

  function change(changes) {
    for (const [name, value] of Object.entries({ page: "", ...changes })) {
      if (value) query.set(name, value);
      else query.delete(name);
    }
    history.replaceState(null, "", `#episodes?${query}`);
    show();
    document.activeElement.scrollIntoView({ block: "nearest", inline: "nearest" }); // the list's height has changed
  }

  function addControl(name, title, control) {
    control.oninput = () => change({ [name]: control.value });
    controls.set(name, control);
    byId("filters").append(html("label", { class: "field" }, title, control));
  }

  function episodeLink(row) {
    // Won and lost episodes open beside the baseline, which is the first run that has a score.
    const status = list.columns.findIndex((column) => column.title === "Status");
    const beside = query.get(AGAINST) ? { with: list.rows.find((each) => each.values[status] === "scored").values[1] } : {};
    const link = html("a", { href: viewerAddress(list, row, query, beside) }, html("bdi", {}, row.key));
    link.onclick = () => history.replaceState(null, "", `#episodes?${query}&row=${list.rows.indexOf(row)}`);
    links.set(row, link);
    return link;
  }

  function cell(row, at, column) {
    const value = row.values[at];
    if (at === 0) return html("th", { scope: "row" }, row.file ? episodeLink(row) : html("bdi", {}, value));
    if (at === 1) return html("td", { class: "choice", title: value }, runLabel(list, list.runs[row.run]));
    const text = wording(column, value);
    if (column.kind === "choice" && list.meanings.has(text)) return html("td", { class: "choice" }, explained(list, text, true));
    if (column.kind !== "flag" || !text) return html("td", { class: column.kind, title: text }, text);
    return html("td", { class: `flag ${value ? "good" : "bad"}`, "aria-label": text }, value ? "✓" : "✗");
  }

  function show() {
    const rows = select(list, query);
    const last = Math.max(0, Math.ceil(rows.length / PAGE) - 1);
    const page = Math.min(Math.max(parseInt(query.get("page")) || 0, 0), last);
    const shown = rows.slice(page * PAGE, (page + 1) * PAGE);
    links.clear();
    byId("list").tBodies[0].replaceChildren(
      ...shown.map((row) => html("tr", {}, listed.map(([at, column]) => cell(row, at, column)))));

    const count = (number) => number.toLocaleString("en");
    const range = `${count(page * PAGE + 1)}–${count(page * PAGE + shown.length)} of ${count(rows.length)}`;
    const whole = rows.length < list.rows.length ? ` (${count(list.rows.length)} in all)` : "";
    byId("count").textContent = (rows.length ? range : "None matches") + whole;
    if (byId("csv")) byId("csv").textContent = `Download CSV (${count(rows.length)} ${rows.length === 1 ? "row" : "rows"})`;
    for (const [id, to] of [["earlier", page - 1], ["later", page + 1]]) {
      const exists = to >= 0 && to <= last;
      byId(id).ariaDisabled = !exists; // a button that is really disabled would drop the focus
      byId(id).onclick = () => exists && change({ page: to });
    }
    for (const head of byId("list").tHead.rows[0].cells) {
      head.ariaSort = head.textContent === query.get("sort") ? (query.has("down") ? "descending" : "ascending") : null;
    }
    for (const [link, place] of places) link.href = `#${place}${query.size ? "?" : ""}${query}`;
    showFilters();
  }

  function showFilters() {
    const notes = [];
    for (const [name, control] of controls) {
      const value = query.get(name) ?? "";
      if (control.value !== value) control.value = value;
      control.classList.toggle("set", Boolean(value));
      if (control.dataset.rare) control.parentNode.hidden = !value && control !== document.activeElement;
      if (control.value !== value) notes.push(`This report has no ${name.toLowerCase()} “${value}”.`);
      else if (!["search", "Run"].includes(name) && list.meanings.has(value)) notes.push(`${value} – ${list.meanings.get(value)}`);
    }
    byId("message").textContent = notes.join(" ");
    byId("message").hidden = !notes.length;
  }

  // Shows what the address names, and puts the focus there. `row` names the episode that the reader comes back from.
  function follow() {
    const [, place, text] = location.hash.match(/^#?([^?]*)\??(.*)$/);
    query = new URLSearchParams(text);
    const row = list.rows[query.get("row")];
    const at = select(list, query).indexOf(row);
    query.delete("row");
    if (at >= 0) query.set("page", Math.floor(at / PAGE));
    if (query.get("page") === "0") query.delete("page");
    show();
    const part = place ? byId(place) : null;
    part?.scrollIntoView();
    (links.get(row) ?? part?.querySelector("h2") ?? part)?.focus();
  }

  // The CSV's first line has the headings, and the others are those of the list's rows, in their order.
  async function download(event) {
    event.preventDefault();
    try {
      const [head, ...lines] = await load("csv.js");
      if (lines.length !== list.rows.length + 1) throw new Error("The report has changed. Reload the page.");
      const lineOf = new Map(list.rows.map((row, at) => [row, lines[at]]));
      const text = [head, ...select(list, query).map((row) => lineOf.get(row)), ""].join("\r\n");
      const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
      html("a", { href, download: byId("csv").download }).click();
    } catch (error) {
      byId("count").textContent = error.message;
    }
  }

  addControl("search", "Search", html("input", { type: "search" }));
  list.columns.forEach((column, at) => {
    if (column.kind === "text") return;
    const values = [...new Set(list.rows.map((row) => row.values[at]))].filter((value) => value !== null);
    const isNumber = column.kind === "number";
    const choices = isNumber ? ["some"] : values.sort(comparer(column)).map((value) => wording(column, value));
    const options = choices.map((choice) => new Option(choice, choice));
    // A filter with nothing to choose, or on a number, appears only when a link sets it.
    const rare = choices.length < 2 ? { "data-rare": "yes" } : {};
    addControl(column.title, column.title, html("select", rare, new Option("any", ""), options));
  });
  const clear = html("button", {}, "Clear");
  clear.onclick = () => change(Object.fromEntries([...controls.keys()].map((name) => [name, ""])));
  byId("filters").append(clear);

  byId("list").tHead.append(html("tr", {}, listed.map(([, { title, kind }]) => {
    const meaning = list.meanings.has(title) ? { class: "explained", "aria-description": list.meanings.get(title) } : {};
    const button = html("button", meaning, title);
    button.onclick = () => change({ sort: title, down: query.get("sort") === title && !query.has("down") ? "1" : "" });
    return html("th", { scope: "col", class: kind }, button);
  })));

  addEventListener("hashchange", follow);
  addEventListener("click", ({ target }) => target.href === location.href && follow());
  byId("csv")?.addEventListener("click", download);
  follow();
}

loadList().then(startList, (error) => (byId("count").textContent = error.message));
