// Divides what is too large for a slide: boxes between their parts, and text between its lines.
const Dividing = (() => {
  const PICTURES = "svg, img, mjx-container", HEADINGS = "h1, h2, h3, h4, h5, h6";
  const WHOLE = `${PICTURES}, ${HEADINGS}, summary, details:not([open]), .deck-figure, .deck-captioned, .lk-option`;
  const INTRODUCES = `${HEADINGS}, .lk-kicker, .lk-title, .deck-block:has(> :is(${HEADINGS}))`;
  const bottomOf = element => element.getBoundingClientRect().bottom;
  const isBlock = element => !getComputedStyle(element).display.startsWith("inline");
  const isText = element => element.matches("pre") || ![...element.children].some(isBlock);

  // Such a box would be no shorter for having less in it.
  function hasAFixedHeight(element) {
    const empty = element.cloneNode(false);
    element.after(empty);
    const isFixed = empty.offsetHeight > 0.9 * element.offsetHeight;
    empty.remove();
    return isFixed;
  }

  function canDivide(element) {
    const style = getComputedStyle(element);
    const inOneRow = style.display === "flex" && style.flexDirection === "row" && style.flexWrap === "nowrap";
    return !element.matches(WHOLE) && !inOneRow && !hasAFixedHeight(element);
  }

  // Every place where the text may be cut: after a line, or else after a word, a long run of letters or a picture.
  function cutsIn(element) {
    const cuts = [], pattern = element.matches("pre") ? /\n|[^\n]{400}/g : /\S{1,80}\s*/g;
    const visit = parent => parent.childNodes.forEach((node, n) => {
      if (node.matches?.(PICTURES)) return cuts.push({ place: [parent, n + 1], bottom: () => bottomOf(node) });
      if (node.nodeType !== Node.TEXT_NODE) return visit(node);
      for (const found of node.data.matchAll(pattern)) {
        const end = found.index + found[0].length;
        cuts.push({ place: [node, end], bottom: () => bottomOfText(node, found.index, found.index + (found[0].trimEnd().length || 1)) });
      }
    });
    visit(element);
    return cuts;
  }

  function bottomOfText(node, from, to) {
    const range = document.createRange();
    range.setStart(node, from);
    range.setEnd(node, to);
    return bottomOf(range);
  }

  // Where an element must end for the body to fit, given what closes below it.
  const limitFor = (element, room) => room.bottom() - (bottomOf(room.body) - bottomOf(element));

  function divideText(element, room) {
    const cuts = cutsIn(element), limit = limitFor(element, room) - 20;
    let [low, high] = [0, cuts.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      [low, high] = cuts[middle].bottom() <= limit ? [middle + 1, high] : [low, middle];
    }
    if (!low || low === cuts.length) return null;
    const range = document.createRange(), rest = element.cloneNode(false);
    range.setStart(...cuts[low - 1].place);
    range.setEnd(element, element.childNodes.length);
    if (element.matches("pre") && !range.toString().trim()) return null;
    rest.append(range.extractContents());
    return rest;
  }

  // Text that stands between blocks becomes a block itself, so that it can be moved and divided as they are.
  function wrapLooseText(element) {
    let run = null;
    for (const node of [...element.childNodes]) {
      if (node.nodeType === Node.ELEMENT_NODE && isBlock(node)) run = null;
      else if (run || node.nodeType === Node.ELEMENT_NODE || node.textContent.trim()) {
        run ??= element.insertBefore(document.createElement("div"), node);
        run.append(node);
      }
    }
  }

  // Moves the end of `element` into a twin, which it returns, until the body fits its room. Null if none moved.
  function divide(element, room) {
    if (!canDivide(element)) return null;
    if (element.matches("table")) return Tables.divideRows(element, limitFor(element, room));
    if (isText(element)) return divideText(element, room);
    wrapLooseText(element);
    const rest = element.cloneNode(false), summary = element.querySelector(":scope > summary");
    const parts = () => [...element.children].filter(part => part !== summary);
    const move = part => { while (part.isConnected) rest.prepend(element.lastChild); };
    const below = parts().slice(1).find(part => bottomOf(part) > room.bottom());
    if (below) move(below);
    while (!room.fits() && parts().length > 1) move(parts().at(-1));
    let remainder = null; // of a part that begins here
    if (!room.fits()) remainder = parts().length ? divide(parts()[0], room) : null;
    else if (rest.firstElementChild) remainder = startTheNext(element, rest, room, parts);
    if (remainder) rest.prepend(remainder);
    if (!rest.firstElementChild) return null;
    if (summary) rest.prepend(summary.cloneNode(true));
    for (const part of [element, rest]) delete part.dataset.folded; // a fold over several slides stays open
    if (element.matches("ol")) rest.start = element.start + element.children.length - (remainder ? 1 : 0);
    return rest;
  }

  // A part that would need dividing even on a slide of its own, or that belongs to a title, may as well begin here.
  // Returns what is then left of it. Otherwise it stays in `rest`, and takes its title or its picture along.
  function startTheNext(element, rest, room, parts) {
    const next = rest.firstElementChild, whole = next.cloneNode(true), last = parts().at(-1);
    const left = room.bottom() - bottomOf(room.body);
    const isTitle = last.matches(INTRODUCES);
    element.append(next);
    const tooTall = next.getBoundingClientRect().height > room.height() - (element === room.body ? 0 : 60);
    const remainder = (isTitle || (tooTall && left > 0.35 * room.height())) && divide(next, room);
    if (remainder && room.fits()) return remainder;
    next.remove();
    rest.prepend(whole);
    const leads = part => part.matches(`${INTRODUCES}, .deck-with-next`);
    const kept = parts().findLastIndex(part => !leads(part)) + 1;
    if (kept) rest.prepend(...parts().slice(kept));
    return null;
  }

  return { divide };
})();
