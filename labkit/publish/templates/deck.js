// Outputs differ from run to run and fonts from machine to machine, so slides are fitted where they are shown.
// A body is laid out with no text under SMALLEST_TYPE, and magnified at least LEAST times: 20 px on the slide.
// What does not fit then continues on a further slide.
(() => {
  const WIDTH = 1280, HEIGHT = 720, FOOTER = 38;
  const SMALLEST_TYPE = 15, LEAST = 1.34, MOST = 1.7, STEP = 0.06;
  const FIGURE_HEIGHT = 400, LOWEST_FIGURE = 300, CARD_MARGINS = 56, CAPTION = 50, BLOCK_GAP = 12;
  const LEAST_FORMULA = 0.7, FORMULA_MARGINS = 40;
  const FOR_LOOKING_UP = ".lk details:not(.lk-finding)";

  const bodyOf = slide => slide.querySelector(".deck-body");
  const { all } = Fitting;

  const display = (slide, on) => [slide, slide.parentElement].forEach(one => one.classList.toggle("deck-measuring", on));

  function measuring(slide, action) {
    display(slide, true);
    const result = action();
    display(slide, false);
    return result;
  }

  // Magnifies the body, and returns the room that it then has.
  function magnify(slide, factor) {
    const body = bodyOf(slide), frame = body.parentElement, height = HEIGHT - FOOTER - frame.offsetTop;
    frame.style.height = `${height}px`;
    body.style.width = `${Math.floor(frame.offsetWidth / factor)}px`;
    body.style.transform = `scale(${factor})`;
    return {
      body,
      fits: () => body.scrollHeight * factor <= height + 1,
      isTooWide: () => body.scrollWidth * factor > frame.offsetWidth + 2,
      bottom: () => frame.getBoundingClientRect().bottom,
      height: () => frame.getBoundingClientRect().height,
    };
  }

  // labkit's views fold away what is only for looking up. Any other fold is fitted, and printed, as if it were open.
  function unfold(body) {
    for (const fold of all(body, `details:not([open], ${FOR_LOOKING_UP})`)) {
      fold.open = true;
      if (!fold.closest(".lk")) fold.dataset.folded = "";
    }
  }

  // Those folds are not worth a further slide, or paper. The slide's foot names them, and the lesson's page has them.
  function nameFolds(slide, hasRoom) {
    const folds = all(bodyOf(slide), "details:not([open])").filter(fold => fold.checkVisibility());
    if (!folds.length) return;
    const foot = slide.appendChild(document.createElement("p"));
    const names = new Set(folds.map(fold => fold.querySelector("summary")?.textContent.trim()));
    foot.textContent = `More on the lesson's page: ${[...names].join(" · ")}`;
    foot.className = hasRoom ? "deck-folds" : "deck-folds deck-left-out";
    if (!hasRoom) folds.forEach(fold => fold.remove());
  }

  // A picture leaves room for its caption, and the two stay on one slide.
  function fitImages(body, height) {
    for (const image of all(body, "img")) image.style.maxHeight = `${height - 10}px`;
    for (const block of all(body, ".deck-block:has(img)")) {
      const [image, another] = all(block, "img"), caption = Fitting.captionAfter(block);
      const own = block.offsetHeight - image.offsetHeight;
      if (another || own > 0.3 * height) continue;
      image.style.maxHeight = `${height - own - 4 - (caption ? caption.offsetHeight + BLOCK_GAP : 0)}px`;
      block.classList.add("deck-captioned", ...(caption ? ["deck-with-next"] : []));
    }
    for (const figure of all(body, "figure:has(img):not(.deck-captioned *)")) {
      const image = figure.querySelector("img"), own = figure.offsetHeight - image.offsetHeight;
      if (own > 0.3 * height) continue;
      image.style.maxHeight = `${height - own - 40}px`;
      figure.classList.add("deck-captioned");
    }
  }

  function makeLegible(slide) {
    const body = bodyOf(slide), shown = selector => all(body, selector).filter(element => element.checkVisibility());
    magnify(slide, LEAST);
    unfold(body);
    Fitting.markScrollers(body);
    const small = all(body, ":not(svg, svg *, mjx-container, mjx-container *, sub, sup)")
      .filter(element => parseFloat(getComputedStyle(element).fontSize) < SMALLEST_TYPE);
    small.forEach(element => element.style.setProperty("font-size", `${SMALLEST_TYPE}px`, "important"));
    const height = Math.floor(body.parentElement.offsetHeight / LEAST), excess = () => body.scrollHeight - height;
    for (const box of all(body, ".deck-figure"))
      box.style.height = `${Math.min(height, 1.12 * (JSON.parse(box.dataset.figure).layout?.height ?? FIGURE_HEIGHT))}px`;
    fitImages(body, height);
    for (const svg of shown(":is(.deck-output, .deck-diagram) svg:not(svg *, mjx-container *)")) {
      const around = svg.closest(".lk-card") ? CARD_MARGINS : CAPTION;
      Drawings.fitDrawing(svg, Fitting.widthFor(svg, body), height - around, SMALLEST_TYPE, 1.3 * SMALLEST_TYPE);
    }
    for (const formula of shown("mjx-container")) {
      // A formula gives up some height, if that keeps it on one slide with its text.
      const own = formula.offsetHeight, left = own - excess() - 4;
      const most = own > height / 2 && left >= LEAST_FORMULA * own ? left : Infinity;
      const around = FORMULA_MARGINS + (formula.closest("table")?.tHead?.offsetHeight ?? 0);
      Drawings.fitFormula(formula, Fitting.widthFor(formula, body), Math.min(most, height - around), LEAST_FORMULA);
    }
    nameFolds(slide, excess() <= 0);
    // An image or a figure gives up some height, if that keeps it on one slide with its text.
    const [image] = shown("img"), lowered = image && image.offsetHeight - excess() - 2;
    if (excess() > 0 && lowered >= LOWEST_FIGURE) image.style.maxHeight = `${lowered}px`;
    const [figure] = all(body, ".deck-figure"), left = figure && figure.offsetHeight - excess();
    if (left >= LOWEST_FIGURE && left < figure.offsetHeight) figure.style.height = `${left - 2}px`;
    Fitting.divideWideTables(body);
  }

  // A warning stays on each slide that shows a result in doubt, unless that slide has the warning itself.
  function dropNeedlessDoubts(slide) {
    const needed = all(slide, "[data-doubts]").flatMap(block => block.dataset.doubts.split("\n"));
    const said = all(slide, ".deck-body .lk-note").map(note => note.textContent.trim().replace(/\s+/g, " "));
    for (const doubt of all(slide, ".deck-doubt"))
      if (!needed.includes(doubt.textContent) || said.includes(doubt.textContent)) doubt.remove();
  }

  // A slide with room to spare is magnified further, for as long as its lines hardly wrap more.
  function settle(slide) {
    const body = bodyOf(slide), frame = body.parentElement;
    body.style.top = "0";
    magnify(slide, LEAST);
    const hasCode = body.querySelector("pre");
    const tallest = hasCode ? 1.01 * body.scrollHeight : Math.max(1.2 * body.scrollHeight, 0.7 * frame.offsetHeight / MOST);
    let factor = body.querySelector(".deck-figure") ? LEAST : MOST, room;
    const suits = () => (room = magnify(slide, factor)).fits() && !room.isTooWide() && body.scrollHeight <= tallest;
    while (!suits() && factor > LEAST) factor = Math.max(LEAST, factor - STEP);
    frame.classList.toggle("deck-scrolls", !room.fits() || room.isTooWide());
    body.style.setProperty("--deck-whole", Math.min(frame.offsetWidth / body.scrollWidth, frame.offsetHeight / body.scrollHeight, factor));
    // With no heading to hang from, a body sits a little above the middle.
    if (room.fits() && slide.querySelector(".deck-topic") && !("continued" in slide.dataset))
      body.style.top = `${0.3 * (frame.offsetHeight - body.scrollHeight * factor)}px`;
  }

  function continuation(slide, rest) {
    const next = slide.cloneNode(true);
    bodyOf(next).replaceChildren(...rest.childNodes);
    const heading = next.querySelector(".deck-heading, .deck-topic");
    heading.className = "deck-topic";
    heading.removeAttribute("id");
    next.dataset.continued = "";
    slide.after(next);
    return next;
  }

  function fit(slide) {
    measuring(slide, () => makeLegible(slide));
    while (slide) {
      const next = measuring(slide, () => {
        const room = magnify(slide, LEAST);
        const rest = room.fits() || slide.matches(".deck-cover") ? null : Dividing.divide(room.body, room);
        const further = rest && continuation(slide, rest);
        further?.classList.remove("deck-measuring");
        dropNeedlessDoubts(slide);
        settle(slide);
        return further;
      });
      const blocks = all(slide, ".deck-block");
      const shownAtOnce = "continued" in slide.dataset ? blocks[0].dataset.step : "0";
      for (const block of blocks.filter(block => block.dataset.step !== shownAtOnce)) {
        block.classList.add("fragment");
        block.dataset.fragmentIndex = block.dataset.step;
      }
      slide = next;
    }
  }

  // Plotly cannot measure text on a hidden slide. All figures are drawn ahead, so that printing finds them.
  async function draw(slide) {
    const { style } = bodyOf(slide), { transform } = style;
    display(slide, true);
    style.transform = ""; // plotly would take the magnified sizes of its titles for their own
    await Promise.all(all(slide, ".deck-figure").map(box => drawFigure(box, SMALLEST_TYPE)));
    style.transform = transform;
    display(slide, false);
  }

  // reveal.js reads ?notes as "open the speaker's window", and ?print-pdf as "lay the slides out my way".
  function readOptions() {
    const options = new URLSearchParams(location.search), taken = ["notes", "print-pdf"].filter(name => options.has(name));
    const withNotes = options.has("with-notes") || options.has("notes");
    document.documentElement.classList.toggle("deck-with-notes", withNotes);
    if (taken.length) history.replaceState(null, "", `${location.pathname}${withNotes ? "?with-notes" : ""}${location.hash}`);
  }

  Fitting.typeset().then(async () => {
    readOptions();
    all(document, ".deck-slide").forEach(fit);
    for (const slide of all(document, ".deck-slide:has(.deck-figure)")) await draw(slide);
    all(document, "[data-folded]").forEach(fold => { fold.open = false; });
    Fitting.openForPrinting(() => all(document, "[data-folded], aside.notes details"));
    addEventListener("click", event => {
      const slide = event.target.closest?.("summary")?.closest(FOR_LOOKING_UP)?.closest(".deck-slide");
      if (slide) requestAnimationFrame(() => settle(slide));
    });
    await Reveal.initialize({
      width: WIDTH, height: HEIGHT, margin: 0, maxScale: 4, center: false, hash: true,
      navigationMode: "linear", slideNumber: "c/t", transition: "none", scrollActivationWidth: null,
      controlsTutorial: false, plugins: [RevealNotes],
    });
    document.body.dataset.ready = "";
  });
})();
