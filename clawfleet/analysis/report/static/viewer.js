// The episode page: one run, or two side by side under one scrubber.
"use strict";

const PLAY_MS = 500;

function startViewer(list) {
  const slider = byId("step");
  let state, panes = [], unit = "Step", timer = null, opening = 0, saving = null;

  function seek(at) {
    slider.value = at; // the slider clamps the value
    panes.forEach((pane) => pane.show(slider.valueAsNumber));
    byId("position").textContent = `${unit} ${slider.value} / ${slider.max}`;
    state.set("step", slider.value);
    clearTimeout(saving); // browsers limit how often an address may change
    saving = setTimeout(() => history.replaceState(null, "", `#${state}`), 200);
  }

  function play(on) {
    clearInterval(timer);
    byId("play").textContent = on ? "Pause" : "Play";
    if (on && slider.value === slider.max) seek(0);
    timer = on ? setInterval(() => (slider.value === slider.max ? play(false) : move(1)), PLAY_MS) : null;
  }

  const move = (steps) => seek(slider.valueAsNumber + steps);

  function link(row) {
    const query = new URLSearchParams(state.get("list") ?? "");
    const rows = select(list, query).filter((other) => other.file);
    const at = rows.indexOf(row);
    const beside = state.get("with") ? { with: state.get("with") } : {};
    byId("back").href = `index.html#episodes?${query}`;
    for (const [id, other] of [["earlier", rows[at - 1]], ["later", rows[at + 1]]]) {
      if (other) byId(id).href = viewerAddress(list, other, query, beside);
      else byId(id).removeAttribute("href");
    }
  }

  function offer(id, rows, chosen, first = []) {
    const options = rows.map((row) => new Option(row.values[1], row.values[1], false, row === chosen));
    byId(id).replaceChildren(...first, ...options);
    byId(id).parentNode.hidden = byId(id).length < 2;
  }

  async function open() {
    const mine = ++opening;
    clearTimeout(saving);
    play(false);
    state = new URLSearchParams(location.hash.slice(1));
    const rows = list.rows.filter((row) => row.key === state.get("key") && row.file);
    const first = rows.find((row) => row.values[1] === state.get("run")) ?? rows[0];
    const second = rows.find((row) => row.values[1] === state.get("with") && row !== first);
    offer("run", rows, first);
    offer("with", rows.filter((row) => row !== first), second, [new Option("nothing", "")]);
    link(first);
    document.title = byId("title").textContent = first?.key ?? "Not found";
    try {
      if (!first) throw new Error(`This report has no such ${list.noun.toLowerCase()}.`);
      const loaded = await Promise.all([first, second].filter(Boolean).map(async (row) => {
        const detail = await load(row.file);
        const [images, shapes] = await Promise.all([detail.images, detail.shapes].map(load));
        return { row, detail: { ...detail, shapes }, images };
      }));
      if (mine !== opening) return;
      const details = loaded.map(({ detail }) => detail);
      panes = loaded.map((episode) => drawPane(list, episode, frameOf(details), seek));
      byId("panes").replaceChildren(...panes.map((pane) => pane.node));
      const heads = [...document.querySelectorAll(".facts")]; // given equal heights, so that the images line up
      const height = Math.max(...heads.map((head) => head.offsetHeight));
      heads.forEach((head) => (head.style.minHeight = `${height}px`));
      slider.ariaLabel = unit = details[0].unit;
      slider.max = Math.max(1, ...details.map(({ moments }) => moments.length)) - 1;
      seek(parseInt(state.get("step")) || 0);
    } catch (error) {
      panes = [];
      byId("panes").replaceChildren(html("p", { class: "warnings" }, error.message));
    }
  }

  for (const id of ["run", "with"]) {
    byId(id).onchange = ({ target }) => {
      state.set(id, target.value);
      history.replaceState(null, "", `#${state}`);
      target.blur(); // so that the arrow keys scrub again
      open();
    };
  }
  slider.oninput = () => seek(slider.value);
  byId("step-back").onclick = () => move(-1);
  byId("step-on").onclick = () => move(1);
  byId("play").onclick = () => play(!timer);
  addEventListener("keydown", (event) => {
    const far = event.shiftKey ? 10 : 1;
    const action = {
      ArrowLeft: () => move(-far),
      ArrowRight: () => move(far),
      Home: () => seek(0),
      End: () => seek(slider.max),
      " ": () => play(!timer),
    }[event.key];
    const taken = event.target.tagName === "SELECT" || (event.target.tagName === "BUTTON" && event.key === " ");
    if (!action || taken || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  });
  addEventListener("hashchange", open);
  open();
}

loadList().then(startViewer, (error) => (byId("panes").textContent = error.message));
