// The episode list. Its state is in the address, so that links can filter it and Back returns to it.
"use strict";

const PAGE = 25;
const PREFIX = "#episodes?";

function startList(list) {
  let query = new URLSearchParams();
  const controls = new Map();
  const listed = [...list.columns.entries()].filter(([, column]) => column.listed);

  function change(changes) {
    for (const [name, value] of Object.entries({ page: "", ...changes })) {
      if (value) query.set(name, value);
      else query.delete(name);
    }
    history.replaceState(null, "", PREFIX + query);
    show();
  }

  function addControl(name, title, control) {
    control.oninput = () => change({ [name]: control.value });
    controls.set(name, control);
    byId("filters").append(html("label", { class: "field" }, title, control));
  }

  function cell(row, at, column) {
    const value = row.values[at];
    if (at === 0) {
      const name = html("bdi", {}, value);
      return html("th", { scope: "row" }, row.file ? html("a", { href: viewerAddress(list, row, query) }, name) : name);
    }
    if (at === 1) return html("td", { class: "choice", title: value }, runLabel(list.runs[row.run]));
    const text = wording(column, value);
    if (column.kind !== "flag" || !text) return html("td", { class: column.kind, title: text }, text);
    return html("td", { class: `flag ${value ? "good" : "bad"}`, "aria-label": text }, value ? "✓" : "✗");
  }

  function show() {
    const rows = select(list, query);
    const last = Math.max(0, Math.ceil(rows.length / PAGE) - 1);
    const page = Math.min(Math.max(parseInt(query.get("page")) || 0, 0), last);
    const shown = rows.slice(page * PAGE, (page + 1) * PAGE);
    byId("list").tBodies[0].replaceChildren(
      ...shown.map((row) => html("tr", {}, listed.map(([at, column]) => cell(row, at, column)))));

    const count = (number) => number.toLocaleString("en");
    const range = `${count(page * PAGE + 1)}–${count(page * PAGE + shown.length)} of ${count(rows.length)}`;
    const whole = rows.length < list.rows.length ? ` (${count(list.rows.length)} in all)` : "";
    byId("count").textContent = (rows.length ? range : "None matches") + whole;
    for (const [id, to] of [["earlier", page - 1], ["later", page + 1]]) {
      byId(id).disabled = to < 0 || to > last;
      byId(id).onclick = () => change({ page: to });
    }
    for (const [name, control] of controls) {
      const value = query.get(name) ?? "";
      if (control.value !== value) control.value = value;
      control.classList.toggle("set", Boolean(value));
      if (control.dataset.rare) control.parentNode.hidden = !value;
    }
    for (const head of byId("list").tHead.rows[0].cells) {
      head.ariaSort = head.textContent === query.get("sort") ? (query.has("down") ? "descending" : "ascending") : null;
    }
  }

  function follow() {
    if (location.hash.startsWith(PREFIX)) query = new URLSearchParams(location.hash.slice(PREFIX.length));
    show();
    if (location.hash.startsWith("#episodes")) byId("episodes").scrollIntoView();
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
    const button = html("button", {}, title);
    button.onclick = () => change({ sort: title, down: query.get("sort") === title && !query.has("down") ? "1" : "" });
    return html("th", { scope: "col", class: kind }, button);
  })));

  addEventListener("hashchange", follow);
  addEventListener("click", ({ target }) => target.hash?.startsWith(PREFIX) && target.hash === location.hash && follow());
  follow();
}

loadList().then(startList, (error) => (byId("count").textContent = error.message));
