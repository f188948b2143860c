// Decodes the data that report/html/embedded writes. Features and samples are identified by index, and the key `rows`
// holds feature indices.
const embedded = JSON.parse(document.getElementById("data").textContent);

function decompressJson(base64) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// In the JSON, NaN is null and the infinities are strings.
export const decodeNumber = (value) => Number(value ?? NaN);

export const data = await decompressJson(embedded.main);
for (const column of [...data.columns, ...(data.samples?.columns ?? [])]) {
  column.values &&= column.values.map(decodeNumber);
}

export const allFeatureIndices = data.labels.map((_, featureIndex) => featureIndex);
export const getText = (column, index) => column.texts[column.codes[index]] ?? "";
export const getFeatureId = (featureIndex) => getText(data.columns[0], featureIndex);
export const getFamilyColour = (family) => data.candidates.find(({ name }) => name === family)?.colour ?? "#888";

// Returns the column with this `role` in the test of `contrastIndex` or, if that is omitted, in the selection.
export const findColumn = (role, contrastIndex) =>
  data.columns.find((column) => column.role === role && column.contrast === contrastIndex);

// Returns a feature's scores, and its quantiles in the concatenated groups of all groupings.
export async function loadSummary(featureIndex) {
  const { size, blocks } = embedded.summaries;
  const block = await decompressJson(blocks[Math.floor(featureIndex / size)]);
  return Object.fromEntries(Object.entries(block).map(([name, byFeature]) => [name, byFeature[featureIndex % size]]));
}

// Returns a feature's value in each sample, or null if the report omits them.
export async function loadValues(featureIndex) {
  const storageIndex = embedded.values?.rows.indexOf(featureIndex) ?? -1;
  if (storageIndex < 0) return null;
  const { size, blocks } = embedded.values;
  return (await decompressJson(blocks[Math.floor(storageIndex / size)]))[storageIndex % size].map(decodeNumber);
}
