"""The images and plotly figures in a cell's outputs, as HTML."""

import base64
import json
import re
from html import escape
from typing import Any

from bs4 import BeautifulSoup
from nbformat import NotebookNode

from labkit.publish.notebook import setting

PLOTLY = "application/vnd.plotly.v1+json"
IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")


def image_in(output: NotebookNode) -> str | None:
    """At the size that its metadata asks for, which is half its pixels for a retina figure."""
    if (address := image_address(output.data)) is None:
        return None
    kind, alt = address[len("data:") : address.index(";")], escape(output.data.get("text/plain", ""))
    asked = setting(output, kind, default={}) or output.get("metadata", {})
    size = "".join(f' {k}="{escape(str(asked[k]))}"' for k in ("width", "height") if k in asked)
    return f'<p class="deck-image"><img src="{escape(address)}" alt="{alt}"{size}></p>'


def image_address(data: dict[str, Any]) -> str | None:
    kind = next((kind for kind in IMAGES if kind in data), None)
    if kind is None:
        return None
    # Outputs hold SVG as text, and attachments may hold it either way.
    encoded = base64.b64encode(data[kind].encode()).decode() if "<" in data[kind] else data[kind]
    return f"data:{kind};base64,{''.join(encoded.split())}"


def figure_box(figure: dict[str, Any]) -> str:
    return f'<div class="deck-figure" data-figure="{escape(json.dumps(figure))}"></div>'


def figures_in_script(html: str) -> list[dict[str, Any]]:
    """Colab saves a plotly figure only as a script: `Plotly.newPlot("id", data, layout, config)`."""
    decode, comma = json.JSONDecoder().raw_decode, re.compile(r"\s*,\s*")
    figures = []
    for script in BeautifulSoup(html, "html.parser").find_all("script") if "Plotly.newPlot" in html else []:
        text = script.string or ""
        call = re.search(r'Plotly\.newPlot\(\s*"[^"]*"\s*,\s*(?=\[)', text)
        if call is None:
            continue
        try:
            data, end = decode(text, call.end())
            layout = decode(text, gap.end())[0] if (gap := comma.match(text, end)) else {}
            more = re.search(r"Plotly\.addFrames\('[^']*',\s*", text)
            figures.append(
                {"data": data, "layout": layout, "frames": decode(text, more.end())[0] if more else []}
            )
        except ValueError:  # written by hand in JavaScript, not by plotly.py
            continue
    return figures
