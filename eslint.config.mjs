import js from "@eslint/js";

export default [
  { ignores: ["target/", "dist/"] },
  js.configs.recommended,
  { files: ["tests/workloads/*.js"], languageOptions: { sourceType: "commonjs" } },
  {
    files: ["crates/guest/preload/*.cjs"],
    languageOptions: {
      // It runs in whatever Node an image has.
      ecmaVersion: 2017,
      globals: { Buffer: "readonly", __dirname: "readonly", process: "readonly" },
    },
  },
];
