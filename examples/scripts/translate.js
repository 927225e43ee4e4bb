// workflow run examples/scripts/translate.js --model MODEL \
//   --args '{"text": "Good morning.", "languages": ["French", "German", "Spanish"]}'

export const meta = {
  name: "translate",
  description: "Translates a text and back again, two languages at a time",
};

/** @type {{ text: string, languages: string[] }} */
const { text, languages } = args;

/**
 * Asks up to three times, and waits longer after each failure.
 * @param {string} prompt
 * @param {string} label
 */
async function insist(prompt, label) {
  let answer = await agent(prompt, { label });
  for (const seconds of [2, 10]) {
    if (answer !== null) break;
    await new Promise((resolve) => setTimeout(() => resolve(null), seconds * 1000));
    answer = await agent(prompt, { label });
  }
  return answer;
}

// Timing decides which lane takes which language. A resume replays that too.
/** @type {{ language: string, there: string | null, back: string | null }[]} */
const results = [];
let next = 0;
async function lane() {
  while (next < languages.length) {
    const index = next++;
    const language = languages[index];
    const there = await insist(`Translate into ${language}:\n\n${text}`, language);
    const back = there && (await insist(`Translate into English:\n\n${there}`, `from ${language}`));
    results[index] = { language, there, back };
    emit(results[index]);
  }
}
await Promise.all([lane(), lane()]);

// @ts-expect-error: a script is the body of a function
return results;
