// Fits drawings and formulas into a given room. What is too large is cut into parts, between nodes or lines.
const Drawings = (() => {
  const MARGIN = 3;
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const GLYPHS = "path, rect, text";
  // What a cut should spare, from what is best kept whole to what must be.
  const OF_A_DRAWING = [".lk-node, .node, .edgeLabel, rect, text", ".lk-node, .node, text"];
  const OF_A_FORMULA = ["[data-mml-node], " + GLYPHS, GLYPHS];

  function size(svg, width, height) {
    Object.assign(svg.style, { width: `${width}px`, height: `${height}px`, maxWidth: "none", minWidth: "0" });
  }

  // The extent of each of these elements, in the units of the viewBox.
  function placesOf(svg, selector) {
    const view = svg.viewBox.baseVal, frame = svg.getBoundingClientRect(), unit = view.width / frame.width;
    return all(svg, selector).map(element => {
      const { left, top, width, height } = element.getBoundingClientRect();
      const x = view.x + (left - frame.left) * unit, y = view.y + (top - frame.top) * unit;
      return { x: [x, x + width * unit], y: [y, y + height * unit], isDrawn: width > 0 || height > 0 };
    });
  }

  // Cuts a stretch into pieces of at most `most`, in the gaps between `obstacles`. With no gap, pieces overlap.
  function pieces(from, end, most, obstacles) {
    const found = [], levels = obstacles.map(level => level.filter(([a, b]) => b - a < most).sort((p, q) => p[0] - q[0]));
    while (end - from > most + 1) {
      const count = Math.ceil((end - from) / most), even = from + (end - from) / count, limit = from + most;
      const gaps = levels.map(level => {
        let reach = from;
        return [...level, [Infinity, Infinity]].flatMap(([a, b]) => {
          const cut = a >= reach ? Math.min(a === Infinity ? Math.max(even, reach) : (reach + a) / 2, limit) : -Infinity;
          const usable = cut >= reach && cut > from + 0.3 * most;
          reach = Math.max(reach, b);
          return usable ? [cut] : [];
        });
      }).find(cuts => cuts.length) ?? [];
      const cost = cut => (end - cut <= (count - 1) * most ? Math.abs(cut - even) : most + limit - cut);
      const [cut] = gaps.sort((a, b) => cost(a) - cost(b));
      found.push([from, cut ?? limit]);
      const crossed = levels.at(-1).filter(([a, b]) => a < limit && b > limit && a > from + 0.1 * most);
      from = cut ?? Math.min(limit, ...crossed.map(([a]) => a - MARGIN));
    }
    return [...found, [from, end]];
  }

  // A browser looks a marker or a clip path up in the whole page, and ignores one that is on a hidden slide.
  let copies = 0;
  function renameDefinitions(svg) {
    const ids = new Set(all(svg, "defs [id], marker[id], clipPath[id], symbol[id]").map(one => one.id)), prefix = `part${++copies}-`;
    if (!ids.size) return;
    for (const attribute of all(svg, "*").flatMap(element => [...element.attributes])) {
      if (attribute.name === "id" && ids.has(attribute.value)) attribute.value = prefix + attribute.value;
      else if (attribute.value.includes("#"))
        attribute.value = attribute.value.replace(/#([^\s"')]+)/g, (whole, id) => (ids.has(id) ? `#${prefix}${id}` : whole));
    }
  }

  // Copies of `svg` at this zoom, which together show all of it, in reading order.
  function cut(svg, zoom, width, height, spared) {
    const view = svg.viewBox.baseVal;
    size(svg, view.width * zoom, view.height * zoom);
    if (view.width * zoom <= width + 1 && view.height * zoom <= height + 1) return [svg];
    const levels = spared.map(selector => placesOf(svg, selector)), places = levels.at(-1);
    const holds = ([from, to], [a, b]) => a >= from - 0.5 && b <= to + 0.5, meets = ([from, to], [a, b]) => a < to && b > from;
    const along = (axis, test) => levels.map(level => level.filter(one => one.isDrawn && test(one)).map(one => one[axis]));
    const windows = pieces(view.y, view.y + view.height, height / zoom, along("y", () => true)).flatMap(y =>
      pieces(view.x, view.x + view.width, width / zoom, along("x", one => meets(y, one.y))).map(x => ({ x, y })));
    const shows = (window, place) => holds(window.x, place.x) && holds(window.y, place.y);
    const isWholeSomewhere = places.map(place => place.isDrawn && windows.some(window => shows(window, place)));
    const isAGraph = svg.querySelector(".lk-node, .node"); // of which a part with no node shows only passing lines
    return windows.filter(({ x, y }) => !isAGraph || places.some(one => meets(x, one.x) && meets(y, one.y))).map(window => {
      const part = svg.cloneNode(true), [left, right] = window.x, [top, bottom] = window.y;
      all(part, spared.at(-1)).forEach((element, n) => isWholeSomewhere[n] && !shows(window, places[n]) && element.remove());
      part.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
      size(part, (right - left) * zoom, (bottom - top) * zoom);
      part.style.overflow = "hidden";
      renameDefinitions(part);
      // Dashes mark each side on which the drawing goes on.
      const open = { left: left > view.x, top: top > view.y, right: right < view.x + view.width - 1, bottom: bottom < view.y + view.height - 1 };
      part.dataset.goesOn = Object.keys(open).filter(side => open[side]).join(" ");
      return part;
    });
  }

  // Sizes a drawing so that its smallest text has between `smallest` and `largest` pixels.
  function fitDrawing(svg, width, height, smallest, largest) {
    const view = svg.viewBox.baseVal, texts = all(svg, "text").filter(text => text.textContent.trim());
    if (!view?.width || !texts.length) return;
    const type = Math.min(...texts.map(text => parseFloat(getComputedStyle(text).fontSize)));
    const zoom = Math.max(smallest / type, Math.min(width / view.width, height / view.height, largest / type));
    const parts = cut(svg, zoom, width, height, OF_A_DRAWING);
    for (const part of parts) Object.assign(part.style, { display: "block", margin: parts.length > 1 ? "0 auto 4px" : "0 auto" });
    if (parts[0] !== svg) svg.replaceWith(...parts);
  }

  // A formula with numbered lines fills the width of its paragraph, and has no viewBox until it is given one here.
  function withViewBox(svg, width, height) {
    if (svg.hasAttribute("viewBox")) return svg;
    const outer = svg.cloneNode(false);
    outer.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.replaceWith(outer);
    outer.append(svg);
    svg.removeAttribute("style");
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    return outer;
  }

  // A formula shrinks to no less than `least` of its size, and is cut into lines if that is not enough.
  function fitFormula(container, width, height, least) {
    const svg = container.firstElementChild;
    svg.style.maxWidth = "none";
    const style = getComputedStyle(svg), wide = parseFloat(style.width), tall = parseFloat(style.height);
    svg.style.maxWidth = "";
    const whole = Math.min(wide > width + 5 ? width / wide : 1, height / tall);
    if (!(whole < 1)) return;
    const framed = withViewBox(svg, wide, tall), factor = whole >= least ? whole : (1 + least) / 2;
    const parts = cut(framed, factor * wide / framed.viewBox.baseVal.width, width, height, OF_A_FORMULA);
    container.replaceWith(...parts.map(part => {
      const line = container.cloneNode(false);
      line.style.minWidth = "0";
      part.style.verticalAlign = "middle";
      line.append(part);
      return line;
    }));
  }

  return { fitDrawing, fitFormula };
})();
