"""What a widget showed when its notebook was saved, as ordinary outputs."""

from collections.abc import Iterator
from html import escape
from typing import Any

from nbformat import NotebookNode, from_dict

from labkit.publish.notebook import setting
from labkit.publish.slides.pictures import IMAGES

WIDGET = "application/vnd.jupyter.widget-view+json"
_MEDIA = ("ImageModel", "VideoModel", "AudioModel")
_STATE = "application/vnd.jupyter.widget-state+json"


def states_in(notebook: NotebookNode) -> dict[str, Any]:
    """By model id. Colab leaves the level called "state" out."""
    saved = setting(notebook, "widgets", _STATE, default={})
    return saved.get("state", saved)


def _shown(kind: str, text: object) -> NotebookNode:
    return from_dict({"output_type": "display_data", "data": {kind: str(text)}, "metadata": {}})


def outputs_of(model_id: str, states: dict[str, Any], problems: list[str]) -> list[NotebookNode]:
    """A control becomes its label and its value, since it cannot work without a kernel."""
    model = states.get(model_id.removeprefix("IPY_MODEL_"))
    if not isinstance(model, dict):
        problems.append("a widget was left out, since its state is not saved in the notebook")
        return []
    name, state = str(model.get("model_name")), model.get("state", {})
    if "children" in state:
        # Tabs and accordions name their children: in a list, or before ipywidgets 8 by their numbers.
        titles = state.get("_titles") or {str(n): title for n, title in enumerate(state.get("titles", []))}
        outputs = []
        for n, child in enumerate(state["children"]):
            if title := titles.get(str(n)):
                outputs.append(_shown("text/html", f"<h4>{escape(title)}</h4>"))
            outputs += outputs_of(child, states, problems)
        return outputs
    if name == "OutputModel":
        return [from_dict(output) for output in state.get("outputs", [])]
    if name in ("HTMLModel", "HTMLMathModel"):
        return [_shown("text/html", state.get("value", ""))]
    if name == "ImageModel" and model.get("buffers") and (kind := f"image/{state.get('format')}") in IMAGES:
        return [_shown(kind, model["buffers"][0]["data"])]
    if model.get("model_module") != "@jupyter-widgets/controls" or name in _MEDIA:
        problems.append(f"a widget ({name.removesuffix('Model')}) was left out, since it needs a kernel")
        return []
    value = "•••" if name == "PasswordModel" else _value(state)
    return [_shown("text/plain", ": ".join(filter(None, [state.get("description"), value])))]


def _value(state: dict[str, Any]) -> str:
    labels, index = state.get("_options_labels"), state.get("index")
    if labels and index is not None:
        return ", ".join(labels[n] for n in ([index] if isinstance(index, int) else index))
    return str(state.get("value", ""))


def with_widgets_opened(outputs: list[NotebookNode], states: dict[str, Any]) -> Iterator[NotebookNode]:
    """Each output, and after a widget the outputs that it holds."""
    for output in outputs:
        yield output
        if view := output.get("data", {}).get(WIDGET):
            yield from with_widgets_opened(outputs_of(str(view.get("model_id")), states, []), states)
