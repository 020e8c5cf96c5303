// Divides a table by rows or by columns, so that every cell keeps its headings and its row's labels.
const Tables = (() => {
  const numbers = (from, to) => Array.from({ length: Math.max(0, to - from) }, (_, n) => from + n);
  const edge = element => element.getBoundingClientRect();

  // at[row][column] is the cell that covers that place, so a cell that spans several is in each of them.
  function gridOf(table) {
    const rows = [...table.rows], at = rows.map(() => []);
    rows.forEach((row, r) => {
      let c = 0, last = r; // no cell reaches beyond its section, and a span of 0 reaches to its end
      for (const cell of row.cells) {
        while (at[r][c]) c++;
        for (last = r; last + 1 - r !== cell.rowSpan && rows[last + 1]?.parentElement === row.parentElement;) last++;
        for (const down of numbers(r, last + 1)) for (const across of numbers(c, c + cell.colSpan)) at[down][across] = cell;
      }
    });
    const width = Math.max(0, ...at.map(cells => cells.length));
    const isHeading = r => at[r].some(cell => cell.matches("th")) && at[r].every((cell, c) => cell.matches("th") || !(c || cell.textContent.trim()));
    const isBold = cell => !cell.textContent.trim() || cell.querySelector("b, strong")?.textContent.trim() === cell.textContent.trim();
    const head = table.tHead?.rows.length || Math.max(0, rows.findIndex((_, r) => !isHeading(r) && !at[r].every(isBold)));
    return { table, rows, at, width, head, isHeading };
  }

  // A new table of just these rows and columns. A spanning cell is repeated, and spans what is left of it.
  function excerpt({ table, rows, at, width }, downs, acrosses) {
    const copy = table.cloneNode(false), sections = new Map(), placed = new Set();
    const kept = acrosses.length === width ? ":scope > :is(caption, colgroup)" : ":scope > caption";
    copy.append(...[...table.querySelectorAll(kept)].map(part => part.cloneNode(true)));
    downs.forEach((r, i) => {
      const section = rows[r].parentElement;
      if (!sections.has(section)) sections.set(section, copy.appendChild(section.cloneNode(false)));
      const row = sections.get(section).appendChild(rows[r].cloneNode(false));
      acrosses.forEach((c, j) => {
        const cell = at[r][c];
        if (!cell) return row.insertCell();
        if (placed.has(cell)) return;
        placed.add(cell);
        let [tall, wide] = [1, 1];
        while (at[downs[i + tall]]?.[c] === cell) tall++;
        while (at[r][acrosses[j + wide]] === cell) wide++;
        const twin = row.appendChild(cell.cloneNode(true));
        if (twin.rowSpan !== tall) twin.rowSpan = tall;
        if (twin.colSpan !== wide) twin.colSpan = wide;
      });
    });
    return copy;
  }

  // How many columns at the left say which row this is: those of heading cells, or a group and its member.
  function labelColumns({ rows, at, width, head, isHeading }) {
    const body = numbers(head, rows.length).filter(r => !isHeading(r));
    const leading = test => Math.max(0, numbers(0, width).findIndex(c => !body.some(r => test(at[r][c]))));
    return Math.max(leading(cell => cell?.matches("th")), 1 + leading(cell => cell && cell.rowSpan !== 1));
  }

  // Further tables take the columns that would end to the right of `right`. Returns all of them.
  function divideColumns(table, right) {
    if (edge(table).right <= right + 1) return [table];
    const source = table.cloneNode(true), grid = gridOf(source), downs = numbers(0, grid.rows.length), parts = [];
    const show = acrosses => table.replaceChildren(...excerpt(grid, downs, acrosses).children);
    const fits = acrosses => (show(acrosses), edge(table).right <= right + 1);
    let labels = labelColumns(grid);
    while (labels > 1 && !fits(numbers(0, labels + 1))) labels--;
    const upTo = (from, to) => [...numbers(0, labels), ...numbers(from, to)];
    if (labels >= grid.width || !fits([0])) { // it is not the number of its columns that makes it wide
      table.replaceChildren(...source.children);
      return [table];
    }
    for (let from = labels, to; from < grid.width; from = to) {
      let most = Math.min(grid.width, from + 64);
      for (to = from + 1; to < most;) {
        const middle = (to + most + 1) >> 1;
        [to, most] = fits(upTo(from, middle)) ? [middle, most] : [to, middle - 1];
      }
      // Columns under one heading stay together, where that leaves this table at least half of them.
      const isWithinAGroup = c => c < grid.width && grid.head > 1 && grid.at[0][c] === grid.at[0][c - 1];
      to = numbers(Math.ceil((from + to) / 2), to + 1).findLast(c => !isWithinAGroup(c)) ?? to;
      parts.push(excerpt(grid, downs, upTo(from, to)));
    }
    table.replaceWith(...parts);
    return parts;
  }

  // Leaves in `table` the rows that end above `bottom`, and at least one. Returns a table of the rest, or null.
  function divideRows(table, bottom) {
    const grid = gridOf(table), { rows, head, isHeading } = grid, acrosses = numbers(0, grid.width);
    if (rows.length - head < 2) return null;
    let end = Math.max(head + 1, Math.min(rows.length - 1, rows.findLastIndex(row => edge(row).bottom <= bottom) + 1));
    const source = gridOf(table.cloneNode(true));
    for (; ; end--) { // with fewer rows the columns have other widths, and the text wraps anew
      table.replaceChildren(...excerpt(source, numbers(0, end), acrosses).children);
      if (end === head + 1 || (edge(table).bottom <= bottom + 1 && !isHeading(end - 1))) break;
    }
    const subheading = isHeading(end) ? [] : numbers(head, end).filter(isHeading).slice(-1);
    return excerpt(source, [...numbers(0, head), ...subheading, ...numbers(end, rows.length)], acrosses);
  }

  return { divideColumns, divideRows };
})();
