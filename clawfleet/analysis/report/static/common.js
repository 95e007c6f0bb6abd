// Code that both pages use. Text from a run reaches a page only as text nodes and attribute values.
"use strict";

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

// Each data file is a script that calls this, because a page opened from disk cannot fetch files.
function receive(value) {
  document.currentScript.deliver(value);
}

function load(file) {
  return new Promise((resolve, reject) => {
    const script = html("script", { src: file });
    script.deliver = resolve;
    script.onload = script.onerror = () => {
      script.remove();
      reject(new Error(`${file} is missing or damaged. Reload the page, or run clawfleet report again.`));
    };
    document.head.append(script);
  });
}

// The key and the run become the first two columns.
async function loadList() {
  const { noun, runs, meanings, columns, rows } = await load("list.js");
  const names = runs.map((run) => run.name);
  return {
    noun,
    runs,
    meanings: new Map(Object.entries(meanings)),
    columns: [
      { title: noun, kind: "text", listed: true },
      { title: "Run", kind: "choice", order: names, listed: runs.length > 1 },
      ...columns,
    ],
    rows: rows.map(([run, key, file, ...values]) => ({ run, key, file, values: [key, names[run], ...values] })),
  };
}

// A term with its meaning, as in blocks.html. Tab skips a term that is often repeated.
function explained(list, term, repeated = false) {
  if (!list.meanings.has(term)) return term;
  return html("span", { class: "explained", tabindex: repeated ? -1 : 0, "aria-description": list.meanings.get(term) }, term);
}

// Shows the meaning of the term under the pointer or with the focus, until Escape is pressed.
function explainTerms() {
  const box = byId("meaning");
  let term = null;

  function place() {
    const { left = 0, top = 0, bottom = 0, width = 0 } = term?.getBoundingClientRect() ?? {};
    box.hidden = !width || bottom < 0 || top > innerHeight;
    if (box.hidden) return;
    box.textContent = term.getAttribute("aria-description");
    box.style.left = "0"; // so that its width is not squeezed by the window's edge
    box.style.left = `${Math.max(8, Math.min(left, document.documentElement.clientWidth - box.offsetWidth - 8))}px`;
    box.style.top = `${bottom + box.offsetHeight + 12 > innerHeight ? top - box.offsetHeight - 6 : bottom + 6}px`;
  }

  function explain(node) {
    term = node?.closest?.("[aria-description]") ?? null;
    place();
  }

  addEventListener("mousemove", ({ target }) => explain(target));
  addEventListener("focusin", ({ target }) => explain(target));
  addEventListener("focusout", () => explain(null));
  addEventListener("keydown", ({ key }) => key === "Escape" && explain(null));
  addEventListener("scroll", place, true);
}

// A browser does not scroll to a control that is partly visible, or that lies under a sticky bar.
function keepFocusInView() {
  addEventListener("focusin", ({ target }) => {
    const isSmall = target.offsetHeight < innerHeight / 2;
    if (!target.matches(":focus-visible")) return;
    if (target.closest(".top nav")) target.parentNode.scrollLeft = target.offsetLeft - target.parentNode.offsetLeft - 24;
    else if (isSmall && !target.closest(".top, .scrubber")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

function runLabel(list, run, withMarks) {
  const marks = withMarks ? run.marks.flatMap((mark) => [" ", html("span", { class: "mark" }, explained(list, mark))]) : [];
  return html("span", { class: `label series-${run.series % 10}` }, html("bdi", {}, run.name), marks);
}

function wording(column, value) {
  if (value === null) return "";
  if (column.kind === "flag") return value ? "yes" : "no";
  return column.kind === "number" ? value.toFixed(column.decimals) : String(value);
}

const alphabet = new Intl.Collator("en", { numeric: true });

function comparer(column) {
  if (column.kind === "number" || column.kind === "flag") return (a, b) => a - b;
  const order = column.order ?? [];
  return (a, b) => order.indexOf(a) - order.indexOf(b) || alphabet.compare(a, b);
}

// The rows that a query selects, in its order. A filter on a number selects values above 0.
function select(list, query) {
  const words = (query.get("search") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  let rows = list.rows;
  list.columns.forEach((column, at) => {
    const wanted = query.get(column.title);
    if (!wanted) return;
    rows = rows.filter(({ values }) =>
      column.kind === "number" ? values[at] > 0 : wording(column, values[at]) === wanted);
  });
  if (words.length) {
    rows = rows.filter(({ values }) => {
      const text = values.filter((value) => typeof value === "string").join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
  }
  const at = list.columns.findIndex((column) => column.title === query.get("sort"));
  if (at < 0) return rows;
  const compare = comparer(list.columns[at]);
  const sign = query.has("down") ? -1 : 1;
  return [...rows].sort(({ values: { [at]: a } }, { values: { [at]: b } }) =>
    a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b));
}

// `query` is the list's filter and order, which the viewer needs for its Previous and Next links.
function viewerAddress(list, row, query, more = {}) {
  return `episode.html#${new URLSearchParams({ key: row.key, run: list.runs[row.run].name, ...more, list: query })}`;
}

explainTerms();
keepFocusInView();
