import js from "@eslint/js";

export default [
  { ignores: ["target/", "dist/"] },
  js.configs.recommended,
  { files: ["tests/workloads/*.js"], languageOptions: { sourceType: "commonjs" } },
];
