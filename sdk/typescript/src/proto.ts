/** Every message, enum and service of the API, as protobuf-es generates them. */

export * from "./gen/hibernal/v1/hibernal_pb.js";
export * from "./gen/hibernal/v1/workspace_pb.js";
export * from "./gen/substrate/ateapi/v1/ateapi_pb.js";
