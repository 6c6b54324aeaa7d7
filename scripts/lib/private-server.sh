# shellcheck shell=bash
# Sourced, as root, by scripts that want a server to themselves.

# start_server BINARY [FLAG...]
# Starts a server that `hibernal` and `ask` then talk to. It stops, and its data goes, when the script ends.
start_server() {
    BINARY=$1
    SERVER_DIR=$(mktemp -d -p "${HIBERNAL_SCRATCH:-/var/tmp}" hibernal.XXXXXX)
    export HIBERNAL_CONFIG=$SERVER_DIR/data/client.json
    "$BINARY" up --data-dir "$SERVER_DIR/data" --api-addr 127.0.0.1:0 --gateway-addr 127.0.0.1:0 "${@:2}" \
        2>"$SERVER_DIR/log" &
    SERVER_PID=$!
    trap stop_server EXIT
    local deadline=$((SECONDS + 60))
    until [[ -e $HIBERNAL_CONFIG ]]; do
        if ! kill -0 "$SERVER_PID" 2>/dev/null || ((SECONDS > deadline)); then
            die "the server did not start"
        fi
        sleep 0.05
    done
    GATEWAY=$(jq -r .gateway "$HIBERNAL_CONFIG")
    # In a file, to keep the token off command lines.
    echo "hibernal-token: $(<"$(jq -r .token_file "$HIBERNAL_CONFIG")")" >"$SERVER_DIR/header"
}

stop_server() {
    local status=$?
    kill "$SERVER_PID" 2>/dev/null || true
    wait "$SERVER_PID" || status=$?
    ((status == 0)) || tail --lines 20 "$SERVER_DIR/log" >&2
    rm -rf --one-file-system "$SERVER_DIR"
    exit "$status"
}

hibernal() { "$BINARY" "$@"; }

# ask ATESPACE/ACTOR [CURL_OPTION...]
ask() {
    curl --silent --show-error --fail --max-time 60 --noproxy '*' \
        --header "@$SERVER_DIR/header" --header "ate-target-actor: $1" "${@:2}" "$GATEWAY/"
}
