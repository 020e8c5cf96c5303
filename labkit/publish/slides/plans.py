"""A workshop's plan: which sections of which lessons are shown, and how long it all takes."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path

from labkit.files import read_text
from labkit.publish import PublishError
from labkit.publish.slides.outline import Block, Slide, Talk, plain
from labkit.units import plural

FOLDER = Path(__file__).parents[1] / "plans"
FORMAT = 1


@dataclass(frozen=True)
class Part:
    """Sections of a notebook, or something such as a break. Without `minutes`, it takes its notes' sum."""

    title: str
    notebook: str = ""  # how its file name begins, such as "06"
    sections: tuple[str, ...] = ()  # how their headings begin. With none, every section
    exercises: bool = True
    minutes: int = 0
    text: str = ""

    def slides_from(self, talk: Talk) -> list[Slide]:
        headings = [plain(slide.topic) for slide in talk.slides]
        if unknown := [s for s in self.sections if not any(heading.startswith(s) for heading in headings)]:
            raise PublishError(
                f"{talk.title} has no section {unknown[0]!r}. Choose from {list(dict.fromkeys(headings))}."
            )
        chosen = [s for s in talk.slides if plain(s.topic).startswith(self.sections or "")]
        return [talk.cover, *(slide for slide in chosen if self.exercises or not slide.exercise)]


@dataclass(frozen=True)
class Plan:
    path: Path
    title: str
    minutes: int
    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return self.path.stem

    def notebooks(self, among: list[Path]) -> dict[str, Path]:
        found = {}
        for start in filter(None, (part.notebook for part in self.parts)):
            if len(matches := [path for path in among if path.name.startswith(start)]) != 1:
                raise PublishError(
                    f"The plan needs one notebook whose name begins with {start!r}, not {len(matches)}."
                )
            found[start] = matches[0]
        return found

    def timetable(self, talks: Mapping[str, Talk]) -> list[tuple[Part, list[Slide], int]]:
        """Each part with its slides and its minutes."""
        rows = []
        for part in self.parts:
            if part.notebook:
                slides = part.slides_from(talks[part.notebook])
                if part.text:
                    lead = Block(f"<p>{escape(part.text)}</p>")
                    slides[0] = replace(slides[0], blocks=[*slides[0].blocks, lead])
                rows.append((part, slides, part.minutes or sum(slide.minutes for slide in slides)))
            else:
                lines = filter(None, [part.text, part.minutes and plural(part.minutes, "minute")])
                blocks = [Block(f"<p>{escape(str(line))}</p>") for line in lines]
                rows.append(
                    (part, [Slide(heading=escape(part.title), blocks=blocks, is_cover=True)], part.minutes)
                )
        return rows

    def talk(self, talks: Mapping[str, Talk]) -> Talk:
        """One deck, which opens with the timetable."""
        clock, rows, slides, warnings = 0, [], list[Slide](), []
        for part, own, minutes in self.timetable(talks):
            cells = (f"{clock // 60}:{clock % 60:02}", escape(part.title), f"{minutes} min" * bool(minutes))
            if not minutes:
                warnings.append(f"{self.name} gives {part.title!r} no time. Add `minutes` to that part")
            elif (spoken := sum(slide.minutes for slide in own)) > minutes:
                warnings.append(f"{part.title!r} takes {spoken} minutes by its notes, and has {minutes}")
            rows.append(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>")
            clock, slides = clock + minutes, slides + own
        agenda = Slide(heading="Today", blocks=[Block(f"<table><tbody>{''.join(rows)}</tbody></table>")])
        overrun = f"{self.name} takes {clock} minutes by its notes, and has {self.minutes}"
        return Talk(
            title=self.title,
            cover=Slide(heading=escape(self.title), is_cover=True),
            slides=[agenda, *(replace(slide, subslide=False) for slide in slides)],
            styles=list(dict.fromkeys(style for talk in talks.values() for style in talk.styles)),
            warnings=warnings + [overrun] * (clock > self.minutes),
        )


def plan_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def read_plan(name: str) -> Plan:
    """One of labkit's own by its name, or a file."""
    path = FOLDER / f"{name}.toml" if name in plan_names() else Path(name).expanduser()
    if not path.is_file():
        raise PublishError(
            f"There is no plan {name!r}. Choose from {', '.join(plan_names())}, or name a file."
        )
    try:
        data = tomllib.loads(read_text(path))
        if data["format"] != FORMAT:
            raise PublishError(
                f"{path} is in format {data['format']}, and this labkit reads {FORMAT}. Update it."
            )
        parts = tuple(_part(**part) for part in data["part"])
        return Plan(path, str(data["title"]), int(data["minutes"]), parts)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).removeprefix("_part() ")
        raise PublishError(f"{path} is not a plan: {cause}. Start from a copy of one in {FOLDER}.") from None


def _part(
    title: str,
    notebook: str = "",
    sections: str | list[str] = "",
    exercises: bool = True,
    minutes: int = 0,
    text: str = "",
) -> Part:
    if int(minutes) < 0:
        raise ValueError(f"{title!r} has {minutes} minutes")
    listed = [sections] if isinstance(sections, str) else sections
    return Part(
        str(title),
        str(notebook),
        tuple(map(str, filter(None, listed))),
        bool(exercises),
        int(minutes),
        str(text),
    )
