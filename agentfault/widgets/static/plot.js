// A plotly figure from plain data, or a message in its place.

async function load(library) {
  await import(URL.createObjectURL(new Blob([library], { type: "text/javascript" })));
  return window.Plotly;
}

export default {
  async render({ model, el }) {
    const feed = await model.widget_manager.get_model(model.get("feed").replace("IPY_MODEL_", ""));
    const [message, graph] = [0, 1].map(() => el.appendChild(document.createElement("div")));
    [message.className, graph.className] = ["af-empty", "af-graph"];
    let waiting = false;

    async function draw() {
      const plotly = await (window.agentfaultPlotly ??= load(model.get("library")));
      waiting = false;
      const { data, layout, message: text } = structuredClone(feed.get("value"));
      message.textContent = text;
      [message.hidden, graph.hidden] = [Boolean(data), !data];
      if (!data || !el.clientWidth) return;
      const page = { width: el.clientWidth, height: el.clientHeight, paper_bgcolor: "#0000", plot_bgcolor: "#0000" };
      await plotly.react(graph, data, { ...layout, ...page, dragmode: false }, { displayModeBar: false });
      graph.removeAllListeners("plotly_click");
      graph.on("plotly_click", ({ points }) => model.send(["token", points[0].data.meta[points[0].x]]));
    }
    // A moment later, so that the page first shows what is quick to draw.
    function redraw() {
      graph.hidden = true;
      if (!waiting) setTimeout(draw, 30);
      waiting = true;
    }
    feed.on("change:value", redraw);
    const resizing = new ResizeObserver(redraw);
    resizing.observe(el);
    return () => {
      feed.off("change:value", redraw);
      resizing.disconnect();
      window.agentfaultPlotly?.then((plotly) => plotly.purge(graph));
    };
  },
};
