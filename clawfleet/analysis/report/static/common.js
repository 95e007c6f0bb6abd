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
  const { noun, runs, columns, rows } = await load("list.js");
  const names = runs.map((run) => run.name);
  return {
    noun,
    runs,
    columns: [
      { title: noun, kind: "text", listed: true },
      { title: "Run", kind: "choice", order: names, listed: runs.length > 1 },
      ...columns,
    ],
    rows: rows.map(([run, key, file, ...values]) => ({ run, key, file, values: [key, names[run], ...values] })),
  };
}

function runLabel(run, withMarks) {
  const marks = withMarks ? run.marks.flatMap((mark) => [" ", html("span", { class: "mark" }, mark)]) : [];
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
