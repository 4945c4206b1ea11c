// Keeps the rows that hold every word typed. Only the rows' own text is searched, not the page's labels.
const box = document.getElementById("search");
if (box) {
  const rows = [...document.querySelectorAll("#sample article")].map((element) => ({
    element,
    text: [...element.querySelectorAll(".text")].map((part) => part.textContent).join("\n").toLowerCase(),
  }));
  const filter = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    let shown = 0;
    for (const { element, text } of rows) {
      element.hidden = !words.every((word) => text.includes(word));
      shown += !element.hidden;
    }
    document.getElementById("matches").textContent = words.length ? `${shown} of ${rows.length} match` : "";
  };
  box.addEventListener("input", filter);
  filter();
}
