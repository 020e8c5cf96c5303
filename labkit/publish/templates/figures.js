// Draws a plotly figure into its box, with no text smaller than `smallest` pixels.
function drawFigure(box, smallest = 0) {
  const raise = (key, value) =>
    /font$/.test(key) && typeof value?.size === "number" ? { ...value, size: Math.max(value.size, smallest) } : value;
  const { data = [], layout = {}, frames = [] } = JSON.parse(box.dataset.figure, raise);
  const template = layout.template?.layout;
  if (smallest) {
    const size = { size: Math.max(smallest, layout.font?.size ?? 0) }, title = layout.title;
    layout.font = { ...layout.font, ...size };
    layout.uniformtext ??= { minsize: smallest, mode: "hide" }; // plotly would shrink a label to fit its bar
    if (title?.subtitle) title.subtitle.font = { ...size, ...title.subtitle.font };
    for (const axis of [template?.xaxis, template?.yaxis]) if (axis?.title) axis.title.font ??= size; // or a long one is cut
    Object.assign(layout, { autosize: false, width: box.offsetWidth, height: box.offsetHeight });
  } else if (layout.width > box.offsetWidth) delete layout.width;
  // A see-through figure has grey text, to suit light and dark notebooks. These pages are white.
  if (template?.paper_bgcolor === "rgba(0,0,0,0)") layout.font = { color: "#39424e", ...layout.font };
  const config = { displaylogo: false, showSendToCloud: false, responsive: !smallest };
  return Plotly.newPlot(box, { data, layout, frames, config }).then(() => { box.dataset.drawn = ""; });
}
