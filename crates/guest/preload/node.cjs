// Leaves Node no random state that could outlast a snapshot. It runs before the application, and again in
// each worker, so it keeps to what old releases can parse.
"use strict";

const crypto = require("crypto");
const { randomFillSync } = crypto;

/** Puts `wrap(original)` in a function's place, if this release has it. */
function replace(owner, name, wrap) {
  const original = owner && owner[name];
  if (typeof original !== "function") return;
  owner[name] = Object.defineProperties(wrap(original), {
    name: { value: original.name },
    length: { value: original.length },
  });
}

/** Options of the wrong type go through, for Node to refuse. */
function uncachedUuid(original) {
  return (options = {}) => {
    const isValid = options !== null && typeof options === "object";
    return original(isValid ? { disableEntropyCache: true } : options);
  };
}

/** Node's own checks the arguments, and its answer, which comes from a cache, is dropped. */
function uncachedInt(original) {
  const bytes = Buffer.alloc(6);
  const draw = (min, max) => {
    const range = max - min;
    const unbiased = 2 ** 48 - (2 ** 48 % range);
    for (;;) {
      const drawn = randomFillSync(bytes).readUIntBE(0, 6);
      if (drawn < unbiased) return min + (drawn % range);
    }
  };
  return (...given) => {
    const hasMin = given[1] !== undefined && typeof given[1] !== "function";
    const [min, max, callback] = hasMin ? given : [0, ...given];
    if (typeof callback === "function") {
      return original(min, max, (error) => (error ? callback(error) : callback(undefined, draw(min, max))));
    }
    original(...given);
    return draw(min, max);
  };
}

/**
 * V8's generator cannot be reseeded. This is xoshiro128**, seeded afresh whenever the clock has moved on
 * by a millisecond, as it has in every clone.
 */
function reseedingRandom() {
  const { now } = Date;
  const { imul } = Math;
  const state = new Int32Array(4);
  const rotate = (word, bits) => (word << bits) | (word >>> (32 - bits));
  const next = () => {
    const result = imul(rotate(imul(state[1], 5), 7), 9);
    const shifted = state[1] << 9;
    state[2] ^= state[0];
    state[3] ^= state[1];
    state[1] ^= state[2];
    state[0] ^= state[3];
    state[2] ^= shifted;
    state[3] = rotate(state[3], 11);
    return result;
  };
  let seededAt;
  return () => {
    const time = now();
    if (time !== seededAt) {
      randomFillSync(state);
      seededAt = time;
    }
    return ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
  };
}

if (process.env.HIBERNAL_RESEED !== "0") {
  try {
    process.dlopen({ exports: {} }, `${__dirname}/openssl.node`);
    replace(crypto, "randomInt", uncachedInt);
    replace(crypto, "randomUUID", uncachedUuid);
    replace(crypto, "randomUUIDv7", uncachedUuid);
    const { randomUUID, webcrypto } = crypto;
    replace(webcrypto && Object.getPrototypeOf(webcrypto), "randomUUID", () => () => randomUUID());
    const wantsSequence = process.execArgv.some((flag) => /^--(random[-_]seed|predictable$)/.test(flag));
    if (!wantsSequence) replace(Math, "random", reseedingRandom);
  } catch (error) {
    process.emitWarning(`hibernal: clones of this process will share random state: ${error.message}`);
  }
}
