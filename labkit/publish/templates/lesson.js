// Prepares a page to read for paper. It is always laid out WIDTH pixels wide there, and lesson.css scales it down
// to the sheet, so what fits now fits then, and no figure needs drawing again.
(async () => {
  const WIDTH = 880, HEIGHT = 1100, MOST_OF_A_SHEET = 900, HALF_A_SHEET = 560;
  const { all } = Fitting, main = document.querySelector("main"), blocks = all(main, ".deck-block");
  await Fitting.typeset();

  const closed = all(main, "details:not([open])");
  Fitting.openForPrinting(() => closed.filter(fold =>
    document.querySelector("#page-print-all")?.checked || !fold.closest(".page-code, .lk-not-on-slides")));
  closed.forEach(fold => { fold.open = true; });
  Fitting.markScrollers(main);
  main.classList.add("page-measuring");

  for (const formula of all(main, ".deck-block mjx-container"))
    Drawings.fitFormula(formula, Fitting.widthFor(formula, main), HEIGHT, 0.7);
  for (const svg of all(main, ":is(.deck-output, .deck-diagram) svg:not(svg *, mjx-container *)")) {
    const width = Fitting.widthFor(svg, main), box = svg.getBoundingClientRect();
    const isSqueezed = svg.matches(".deck-diagram *") && svg.viewBox.baseVal.width > 1.6 * width;
    if (box.width > width + 5 || box.height > HEIGHT || isSqueezed) Drawings.fitDrawing(svg, width, HEIGHT, 8, 12);
  }
  Fitting.divideWideTables(main);
  // A browser repeats a <thead> on each sheet, but neither other headings nor a label that spans rows.
  const losesItsLabels = table => table.querySelector("tbody [rowspan]") || (!table.tHead && table.querySelector("th"));
  for (let table of all(main, "table:not(table *)").filter(losesItsLabels)) {
    while (table?.offsetHeight > MOST_OF_A_SHEET) {
      const rest = Tables.divideRows(table, table.getBoundingClientRect().top + HALF_A_SHEET);
      table.classList.add("page-whole");
      if (rest) table.after(rest);
      table = rest;
    }
    table?.classList.add("page-whole");
  }
  for (const block of blocks.filter(block => block.offsetHeight <= HALF_A_SHEET)) block.classList.add("page-whole");
  for (const block of blocks.filter(Fitting.captionAfter)) block.classList.add("page-with-next");
  for (const block of blocks.filter(block => block.scrollWidth > WIDTH + 1))
    block.style.setProperty("--page-zoom", WIDTH / block.scrollWidth);

  main.classList.remove("page-measuring");
  closed.forEach(fold => { fold.open = false; });
  for (const box of all(main, ".deck-figure")) {
    await drawFigure(box);
    if (box.offsetHeight > HEIGHT) box.parentElement.style.setProperty("--page-zoom", HEIGHT / box.offsetHeight);
  }
  document.body.dataset.ready = "";
})();
