// Long lists show their first items, and gain a filter. Without scripts they show everything.
const STEP = 50;

for (const list of document.querySelectorAll("[data-list]")) {
  const items = [...list.children];
  if (items.length <= 12) continue;
  const filter = Object.assign(document.createElement("input"), {
    type: "search",
    placeholder: `Filter ${items.length.toLocaleString("en")} ${list.dataset.list}`,
  });
  filter.setAttribute("aria-label", filter.placeholder);
  const more = document.createElement("button");
  let limit = STEP;
  const update = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const item of items) {
      const name = item.dataset.name.toLowerCase();
      item.hidden = !words.every((word) => name.includes(word)) || ++matches > limit;
    }
    more.hidden = matches > 0 && matches <= limit;
    more.disabled = matches === 0;
    const left = (matches - limit).toLocaleString("en");
    more.textContent = matches ? `Show more (${left} left)` : "Nothing matches";
  };
  filter.addEventListener("input", () => ((limit = STEP), update()));
  more.addEventListener("click", () => ((limit *= 4), update()));
  list.before(filter);
  list.after(more);
  update();
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!(target instanceof HTMLDetailsElement)) return;
  Object.assign(target, { hidden: false, open: true }).scrollIntoView();
}
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
reveal(location.hash);
document.body.classList.add("ready");
