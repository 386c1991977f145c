// Keeping a page up to date.

export const offline = document.getElementById("offline");

/** Call `refresh` until it returns false or the page is left. It rests in a hidden tab, and outlasts a server's restart. */
export async function poll(signal, seconds, refresh) {
  while (!signal.aborted) {
    try {
      const more = await refresh();
      offline.hidden = true;
      if (more === false) return;
    } catch (error) {
      if (signal.aborted) return;
      if (!error.passing) throw error;
      offline.textContent = `${error.message} Trying again…`;
      offline.hidden = false;
    }
    await pause(seconds);
    if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  }
}

export const pause = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));
