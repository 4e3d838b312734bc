// Starts the view in a notebook, where it asks Python for a kernel's text.

function askForSource(model, kernel) {
  return new Promise((resolve) => {
    const receive = (message) => {
      if (message.kernel !== kernel) return;
      model.off("msg:custom", receive);
      resolve(message.source);
    };
    model.on("msg:custom", receive);
    model.send({ kernel });
  });
}

export default {
  render({ model, el }) {
    new Viewer(el, JSON.parse(model.get("scene")), (kernel) => askForSource(model, kernel));
  },
};
