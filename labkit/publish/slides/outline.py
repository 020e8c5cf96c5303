"""Which blocks go on which slide, as the notebook's slide metadata says."""

import re
from dataclasses import dataclass, field
from html import escape, unescape
from pathlib import Path

from bs4 import BeautifulSoup
from nbformat import NotebookNode

from labkit.publish.notebook import setting
from labkit.publish.slides.content import Content, is_removed
from labkit.publish.slides.formulas import FORMULA, readable, split_definitions
from labkit.publish.slides.noise import Doubt, doubts_by_cell

_HEADING = re.compile(r"<h(?P<level>[1-3])\b(?P<attributes>[^>]*)>(?P<html>.*)</h(?P=level)>\s*", re.DOTALL)
_FORMULA = re.compile(rf'<span class="{FORMULA}"[^>]*>\\.(.*?)\\.</span>', re.DOTALL)
_STARTS = ("slide", "subslide")


@dataclass
class Block:
    html: str
    step: int = 0  # how many key presses reveal it
    doubts: tuple[str, ...] = ()  # the warnings that must stand on any slide that shows it


@dataclass
class Slide:
    """`topic` is the latest heading, which a slide without its own shows as a running head."""

    subslide: bool = False
    heading: str = ""
    topic: str = ""
    blocks: list[Block] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    exercise: bool = False  # it sends the room to an exercise
    is_cover: bool = False
    credit: str = ""  # on a cover, the machine that measured
    anchor: str = ""  # the id of its heading, for links
    definitions: list[str] = field(default_factory=list)  # of the macros that hold on it

    @property
    def doubts(self) -> list[str]:
        return list(dict.fromkeys(doubt for block in self.blocks for doubt in block.doubts))

    @property
    def minutes(self) -> int:
        """Each note may begin with its time, as in "2 min. Take a vote"."""
        return sum(int(found[1]) for note in self.notes if (found := re.match(r"(\d+) min\b", plain(note))))


@dataclass
class Talk:
    title: str
    cover: Slide
    slides: list[Slide]
    styles: list[str]
    warnings: list[str]

    @property
    def heading(self) -> str:
        """The title as HTML for another page, such as the index: its words, its formulas and their macros."""
        pieces = re.split(rf'(<span class="{FORMULA}".*?</span>)', self.cover.heading, flags=re.DOTALL)
        html = "".join(p if n % 2 else re.sub("<[^>]*>", "", p) for n, p in enumerate(pieces))
        return f"<span hidden>{''.join(self.cover.definitions)}</span>{html}" if pieces[1:] else html

    @property
    def stacks(self) -> list[list[Slide]]:
        """The cover, and then each slide with the subslides that follow it."""
        stacks: list[list[Slide]] = [[self.cover]]
        for slide in self.slides:
            if not slide.subslide or len(stacks) == 1:
                stacks.append([])
            stacks[-1].append(slide)
        return stacks


def plain(html: str) -> str:
    return unescape(re.sub(r"<[^>]*>", "", html)).strip()


def _anchor(heading: re.Match[str]) -> str:
    found = re.search(r"""\bid=(["'])(.*?)\1""", heading["attributes"])
    return unescape(found[2]) if found else ""


def _only_defines(block: str) -> bool:
    """Whether a paragraph holds nothing but definitions of macros, which show as nothing."""
    rest = _FORMULA.sub(lambda formula: split_definitions(formula[1])[1], block)
    return rest != block and bool(re.fullmatch(r"<p>\s*</p>", rest))


def _without(selector: str, html: str) -> str:
    if "deck-missing" not in html:
        return html
    page = BeautifulSoup(html, "html.parser")
    for element in page.select(selector):
        element.extract()
    return str(page).strip()


def _is_badges(block: str) -> bool:
    """Whether it only has links whose pictures are on the network, such as "Open in Colab"."""
    return "deck-missing" in block and "<img" not in block and not plain(_without("a .deck-missing", block))


class _Outliner:
    def __init__(self, notebook: NotebookNode, path: Path) -> None:
        self.content, self.path = Content(notebook, path), path
        self.results_first = setting(notebook, "labkit", "results_first", default=False)
        self.cover, self.slides, self.step = Slide(is_cover=True), [Slide()], 0
        self.at_headings = True  # until a cell says where slides begin
        self.definitions: list[str] = []

    def start(self, subslide: bool = False) -> None:
        self.slides.append(Slide(subslide, definitions=list(self.definitions)))
        self.step = 0

    def define(self, cell: NotebookNode, is_shown: bool) -> None:
        """Macros hold on every later slide. This slide needs telling only if it does not show them itself."""
        new = self.content.definitions(cell)
        self.definitions += new
        self.slides[-1].definitions += [] if is_shown else new

    def add(self, cell: NotebookNode, kind: str, doubts: list[Doubt]) -> bool:
        """Returns whether the slides show any output of the cell."""
        if kind in _STARTS:
            self.start(subslide=kind == "subslide")
            self.at_headings = False
        attachments = cell.get("attachments")
        notes = self.content.markdown(setting(cell, "labkit", "notes"), attachments)
        if spoken := setting(cell, "labkit", "slide"):
            blocks = self.content.markdown(spoken, attachments)
        else:
            blocks = self.content.blocks(cell, outputs_first=self.results_first and kind in _STARTS)
        visible = [block for block in blocks if not (_only_defines(block) or _is_badges(block))]
        is_whole = visible == blocks and not spoken and kind != "notes" and cell.cell_type == "markdown"
        self.define(cell, is_shown=is_whole)
        slide, blocks = self.slides[-1], visible
        if kind == "notes":
            slide.notes += blocks + notes
            return False
        self.step += kind == "fragment" and bool(blocks and (slide.blocks or slide.heading))
        results = [] if spoken else [one for one in blocks if not one.startswith('<div class="highlight"')]
        # A summary may rest on many measurements, and two warnings are enough to say so.
        warnings = tuple({doubt.cause: doubt.note for doubt in doubts if doubt.note}.values())[:2]
        if any(plain(one) not in warnings for one in results):  # each slide of those will say it
            blocks = [block for block in blocks if plain(block) not in warnings]
        for position, block in enumerate(blocks):
            if self._is_for_the_cover(block, position == 1 and blocks[0].startswith("<h1")):
                self.cover.notes += notes * (position == 0)
            else:
                self._place(block, warnings if block in results else ())
        if "exercise" in setting(cell, "tags", default=[]):
            words = f"Now do this exercise in <code>{escape(self.path.name)}</code>."
            self.slides[-1].exercise = True
            self.slides[-1].blocks.append(Block(f'<p class="deck-do-it">{words}</p>', self.step))
        if not (blocks and blocks[0].startswith("<h1") and notes == self.cover.notes):
            self.slides[-1].notes += notes
        return bool(results)

    def _is_for_the_cover(self, block: str, follows_the_title: bool) -> bool:
        cover, heading = self.cover, _HEADING.fullmatch(block)
        if heading and heading["level"] == "1" and not cover.heading:
            cover.heading, cover.anchor = _without(".deck-missing", heading["html"]), _anchor(heading)
            return True
        is_words = block.startswith("<p>") and "<img" not in block and "deck-missing" not in block
        if is_lead := follows_the_title and is_words and len(plain(block)) <= 320 and not cover.blocks:
            cover.blocks.append(Block(block))
        return is_lead

    def _place(self, block: str, doubts: tuple[str, ...]) -> None:
        if (heading := _HEADING.fullmatch(block)) and self.at_headings:
            self.start()
        slide = self.slides[-1]
        if heading and not (slide.heading or slide.blocks):
            slide.heading, slide.anchor = _without("a .deck-missing", heading["html"]), _anchor(heading)
        elif self.results_first and 'class="lk-sketch"' in block and not self.step:
            slide.blocks.insert(0, Block(block, doubts=doubts))
        else:
            slide.blocks.append(Block(block, self.step, doubts))


def outline(notebook: NotebookNode, path: Path, machine: str | None = None) -> Talk:
    """`machine` is named on the cover if no output records one."""
    outliner, warnings, mentioned = _Outliner(notebook, path), [], set()
    for number, (cell, doubts) in enumerate(zip(notebook.cells, doubts_by_cell(notebook), strict=True), 1):
        kind = setting(cell, "slideshow", "slide_type")
        if kind == "skip" or is_removed(cell):
            if kind in _STARTS:
                outliner.start(subslide=kind == "subslide")
            outliner.define(cell, is_shown=False)
        elif outliner.add(cell, kind, doubts):
            warnings += [
                f"{path.name}, cell {number}: too noisy to teach from: {doubt.cause.rstrip('.')}. "
                "Build it again on a quiet machine, or with LABKIT_BUDGET_SCALE=3"
                for doubt in doubts
                if doubt not in mentioned
            ]
            mentioned |= {doubt for doubt in doubts if doubt.note}
        warnings += outliner.content.warnings(number)

    cover = outliner.cover
    if machine := _machine(notebook) or machine:
        cover.credit = f"Measured on {machine}"
    elif any(cell.cell_type == "code" for cell in notebook.cells):
        cover.credit = "The machine that measured is not recorded in this notebook."
    in_letters = _FORMULA.sub(lambda formula: readable(formula[1]), cover.heading)
    title = plain(in_letters) or setting(notebook, "title") or path.stem
    cover.heading, cover.definitions = cover.heading or escape(title), outliner.definitions
    return Talk(title, cover, _tidy(outliner.slides, cover), outliner.content.styles, warnings)


def _tidy(slides: list[Slide], cover: Slide) -> list[Slide]:
    """Drop the slides on which nothing shows, keep their notes, and give the rest their running heads."""
    kept: list[Slide] = []
    topic = cover.heading
    for slide in slides:
        if slide.heading or slide.blocks:
            # An exercise belongs to the section that it stands in.
            topic = slide.topic = topic if slide.exercise else slide.heading or topic
            kept.append(slide)
        else:
            earlier = kept[-1] if kept else cover
            earlier.notes += [note for note in slide.notes if note not in earlier.notes]
    return kept


def _machine(notebook: NotebookNode) -> str | None:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return next(filter(None, (setting(output, "labkit", "machine") for output in outputs)), None)
