import js from "@eslint/js";

export default [
  { ignores: ["target/", "dist/"] },
  js.configs.recommended,
  // tsc knows the browser's names.
  { files: ["crates/console/web/**/*.js"], rules: { "no-undef": "off" } },
  // ESLint cannot parse TypeScript 7, so it checks what that compiles to. tsc has checked the names.
  { ignores: ["sdk/typescript/dist/gen/"] },
  {
    files: ["sdk/typescript/**/*.js"],
    // The last is for the helper that `using` compiles to.
    rules: { "no-undef": "off", "no-unused-vars": "off", "no-cond-assign": "off" },
  },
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
