// Starts the view in an HTML file, which holds the scene and the kernels' compressed texts.

function embedded(name) {
  return JSON.parse(document.getElementById(name).textContent);
}

function unpackSource(kernel) {
  const { texts, places } = embedded("sources");
  const bytes = Uint8Array.from(atob(texts[places[kernel]]), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

new Viewer(document.body, embedded("scene"), unpackSource, { fillsPage: true });
