"""Notebooks as reveal.js decks, each one HTML file that needs no network, and as pages to read.

notebook → `content` (HTML for each cell) → `outline` (slides) → `deck` and `reading` (the pages)
→ `build` (the files). `markdown`, `formulas`, `static`, `pictures` and `widgets` serve `content`.
`noise` tells `outline` which results are in doubt, and `plans` picks a workshop's slides. `folder` knows
whose each page in the output folder is, and `linking` connects them.
"""
