// Draws each Mermaid diagram in place of its source. One that Mermaid cannot read keeps it, with the reason.
mermaid.initialize({
  startOnLoad: false, securityLevel: "strict", suppressErrorRendering: true, maxTextSize: 100000, maxEdges: 100000,
  htmlLabels: false, flowchart: { htmlLabels: false }, // labels as SVG text, whose size can be measured
  fontFamily: getComputedStyle(document.documentElement).getPropertyValue("--deck-sans"),
});

window.drawDiagrams = async () => {
  for (const [n, source] of document.querySelectorAll(".deck-mermaid").entries()) {
    const box = document.createElement("div");
    try {
      box.innerHTML = (await mermaid.render(`deck-diagram-${n}`, source.textContent)).svg;
      box.className = "deck-diagram";
      source.replaceWith(box);
    } catch (error) {
      box.textContent = `Mermaid cannot draw this. ${error.message}`;
      box.className = "deck-unreadable";
      source.append(box);
    }
  }
};
