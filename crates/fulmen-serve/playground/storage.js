// The browser's database for drafts and marks, which all tabs of this server's page share. It is
// IndexedDB, because the few megabytes of `localStorage` would not hold one photo.

const DATABASE_NAME = "fulmen-playground";
const DATABASE_VERSION = 1;
const STORE_NAMES = ["draftSummaries", "draftTexts", "draftImages", "marks", "markedRecords"];

const otherTabs = new BroadcastChannel(DATABASE_NAME);
let opening;

// Waits for a request to the database, and returns its result.
export function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openDatabase() {
  const request = indexedDB.open(DATABASE_NAME, DATABASE_VERSION);
  request.onupgradeneeded = () => {
    for (const name of STORE_NAMES) request.result.createObjectStore(name);
  };
  const database = await resultOf(request);
  // The browser closes the database when the user clears the site's data.
  database.onclose = () => (opening = undefined);
  return database;
}

// Runs `work` in one transaction, and returns its result once that is committed. `work` gets the
// stores by name, and may wait for nothing but `resultOf`.
async function transact(mode, work) {
  opening ??= openDatabase();
  const transaction = (await opening).transaction(STORE_NAMES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = STORE_NAMES.map((name) => [name, transaction.objectStore(name)]);
  const worked = work(Object.fromEntries(stores)).catch((error) => {
    // A failed request aborts the transaction by itself, but an exception does not.
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  });
  const [result] = await Promise.all([worked, committed]);
  return result;
}

export const read = (work) => transact("readonly", work);

// Writes, and then tells the other tabs that `topic` has changed.
export async function write(topic, work) {
  const result = await transact("readwrite", work);
  otherTabs.postMessage(topic);
  return result;
}

// Calls `listener` whenever another tab may have changed `topic`.
export function onChangeElsewhere(topic, listener) {
  otherTabs.addEventListener("message", ({ data }) => {
    if (data === topic) listener();
  });
  // A tab that the browser has put to sleep gets no messages.
  addEventListener("focus", listener);
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) listener();
  });
}

// Says why the browser did not store something.
export function storageProblem(error) {
  if (error.name === "QuotaExceededError") {
    return "the browser's storage is full. Remove other drafts, or download and remove marks";
  }
  return `the browser refuses to store it (${error.name})`;
}

// Makes the browser ask for confirmation if the user leaves while `hasUnsavedWork()` is true.
export function warnBeforeLeaving(hasUnsavedWork) {
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedWork()) event.preventDefault();
  });
}
