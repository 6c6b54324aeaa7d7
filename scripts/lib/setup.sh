# shellcheck shell=bash
# Sourced by the scripts beside this directory. Each need_* function installs what is missing on Debian
# or Ubuntu, as root or through sudo, and returns at once when nothing is. They print only to stderr.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${HIBERNAL_CACHE:-/var/cache/hibernal}
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
BUILT=$TARGET/release/hibernal
# The second is for the inside of Pods. The tests look for it beside the first.
PROGRAMS=(--bin hibernal --bin hibernal-sandboxd)
# What a script adds to the release profile.
TUNING=()

export CARGO_HOME=${CARGO_HOME:-$HOME/.cargo} RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup}
PATH=$PATH:/usr/sbin:/sbin

RUST_VERSION=1.95.0
RUNSC_RELEASE=20260622
RUNSC_MODULE=gvisor.dev/gvisor/runsc@v0.0.0-20260709014902-8ed0c00a3f90
GO_VERSION=1.26.8
SEAWEEDFS_VERSION=4.18
KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.4.16
HELM_VERSION=4.2.0
NODE_MINIMUM=20.4
NODE_VERSION=22
QEMU_MINIMUM=8.2

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "'$1' needs root: run as root, or install sudo"
        sudo -E -H env "PATH=$PATH" "CARGO_HOME=$CARGO_HOME" "RUSTUP_HOME=$RUSTUP_HOME" "$@"
    fi
}

# at_least VERSION MINIMUM
at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }

installed_packages() {
    dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' "$@" 2>/dev/null |
        sed -n 's/^installed //p' | sort -u
}

need_packages() {
    local missing
    mapfile -t missing < <(comm -23 <(printf '%s\n' "$@" | sort -u) <(installed_packages "$@"))
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "these scripts need Debian or Ubuntu, to install ${missing[*]}"
    say "Installing ${missing[*]}"
    as_root "$ROOT/scripts/lib/install-packages" "${missing[@]}" >&2 || die "cannot install ${missing[*]}"
}

rust_is_fit() {
    local version
    version=$(cargo --version 2>/dev/null) && at_least "${version#cargo }" "$RUST_VERSION" &&
        cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null
}

need_rust() {
    need_packages gcc libc6-dev
    rust_is_fit && return
    PATH=$CARGO_HOME/bin:$PATH
    rust_is_fit && return
    if ! command -v rustup >/dev/null; then
        need_packages curl ca-certificates
        say "Installing rustup"
        curl --proto '=https' -fsSL --connect-timeout 10 https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain none >&2
    fi
    # Chosen for this run only: the user's default toolchain stays theirs.
    export RUSTUP_TOOLCHAIN=$RUST_VERSION
    rustup toolchain install "$RUST_VERSION" --profile minimal --component clippy,rustfmt >&2
    rust_is_fit || die "cannot install Rust $RUST_VERSION with clippy and rustfmt: see https://rustup.rs"
}

# Sets $HIBERNAL_BIN to a fresh build, unless it names a program already.
need_program() {
    [[ -z ${HIBERNAL_BIN:-} ]] || return 0
    need_rust
    cargo build --manifest-path "$ROOT/Cargo.toml" --locked --release --workspace "${PROGRAMS[@]}" "${TUNING[@]}"
    export HIBERNAL_BIN=$BUILT
}

# download_runsc FILE
download_runsc() {
    local arch sha256
    arch=$(uname -m)
    case $arch in
    x86_64) sha256=f18a948bf9c8bbb54eb998549a3a8d719a1c7de2efbe8fdd2ff0ee5fecd06f19 ;;
    aarch64) sha256=62eee121f8c188e347c428acc96f111568ede3be37b906046b6f28bbe2cc40c0 ;;
    *) die "gVisor runs on x86_64 and aarch64, not on $arch" ;;
    esac
    need_packages curl ca-certificates
    say "Downloading gVisor $RUNSC_RELEASE"
    curl -fsSL --connect-timeout 5 --speed-limit 1024 --speed-time 30 -o "$1" \
        "https://storage.googleapis.com/gvisor/releases/release/$RUNSC_RELEASE/$arch/runsc" &&
        sha256sum --check --quiet <<<"$sha256  $1" >&2
}

# go_install DIRECTORY PACKAGE
go_install() {
    local go=go version toolchain
    command -v go >/dev/null || need_packages golang-go
    version=$(go env GOVERSION)
    # From 1.21 on, Go fetches the toolchain that a module asks for. An older one is handed it.
    if ! at_least "${version#go}" 1.21; then
        toolchain=golang.org/toolchain@v0.0.1-go$GO_VERSION.linux-$(go env GOARCH)
        (cd "$1" && go mod download "$toolchain") || return
        toolchain=$(go env GOMODCACHE)/$toolchain
        chmod -R +x "$toolchain/bin" "$toolchain/pkg/tool"
        go=$toolchain/bin/go
    fi
    CGO_ENABLED=0 GOTOOLCHAIN=auto GOBIN=$1 "$go" install "$2" >&2
}

# build_runsc DIRECTORY
build_runsc() {
    say "Building gVisor from source instead, which takes a few minutes"
    go_install "$1" "$RUNSC_MODULE"
}

# install_whole PROGRAM PATH
install_whole() { as_root install -D "$1" "$2.$$" && as_root mv "$2.$$" "$2"; }

need_runsc() {
    local cached=$CACHE/runsc-$RUNSC_RELEASE/runsc scratch
    if [[ -z ${HIBERNAL_RUNSC:-} && ! -x $cached ]]; then
        scratch=$(mktemp -d)
        if download_runsc "$scratch/runsc" || { rm -f "$scratch/runsc" && build_runsc "$scratch"; }; then
            install_whole "$scratch/runsc" "$cached"
        fi
        rm -rf "$scratch"
        [[ -x $cached ]] || die "cannot download or build gVisor: set HIBERNAL_RUNSC to a runsc binary"
    fi
    export HIBERNAL_RUNSC=${HIBERNAL_RUNSC:-$cached}
}

# Sets $HIBERNAL_RUNSC_SHIM to the program through which containerd runs gVisor.
need_runsc_shim() {
    local scratch
    export HIBERNAL_RUNSC_SHIM=${HIBERNAL_RUNSC_SHIM:-$CACHE/runsc-$RUNSC_RELEASE/containerd-shim-runsc-v1}
    [[ -x $HIBERNAL_RUNSC_SHIM ]] && return
    say "Building gVisor's shim for containerd"
    scratch=$(mktemp -d)
    go_install "$scratch" "${RUNSC_MODULE/runsc@/shim@}" && install_whole "$scratch/shim" "$HIBERNAL_RUNSC_SHIM"
    rm -rf "$scratch"
    [[ -x $HIBERNAL_RUNSC_SHIM ]] || die "cannot build it: set HIBERNAL_RUNSC_SHIM to a containerd-shim-runsc-v1"
}

# Sets $CONTAINERD_BIN to the directory of Debian 13's containerd, since that shim needs 1.7 or later.
need_newer_containerd() {
    local prefix=$CACHE/containerd-trixie scratch apt
    export CONTAINERD_BIN=${CONTAINERD_BIN:-$prefix/usr/bin}
    [[ -x $CONTAINERD_BIN/containerd ]] && return
    need_packages debian-archive-keyring
    say "Unpacking Debian 13's containerd"
    scratch=$(mktemp -d)
    # With lists of its own, so that the machine's sources stay as they are.
    mkdir "$scratch/lists"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main" \
        >"$scratch/sources.list"
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
    (cd "$scratch" && "${apt[@]}" update && "${apt[@]}" download containerd/trixie) >&2 &&
        as_root dpkg-deb --extract "$scratch"/containerd_*.deb "$prefix.$$" && as_root mv -T "$prefix.$$" "$prefix"
    rm -rf "$scratch"
    [[ -x $CONTAINERD_BIN/containerd ]] || die "cannot unpack it: set CONTAINERD_BIN to the directory of a containerd"
}

# Sets $HIBERNAL_RUNSC_RELINKED to a second build of gVisor, if Go's cache makes that a matter of seconds.
offer_relinked_runsc() {
    local cached=$CACHE/runsc-$RUNSC_RELEASE-relinked/runsc scratch plan
    if [[ ! -x $cached ]]; then
        command -v go >/dev/null && [[ -d $(go env GOMODCACHE)/${RUNSC_MODULE/\/runsc/} ]] || return 0
        local build=(env CGO_ENABLED=0 GOTOOLCHAIN=auto go install -ldflags=-s)
        # The main package holds the flags, so it is always compiled again.
        plan=$("${build[@]}" -n "$RUNSC_MODULE" 2>&1) && (($(grep -c '/compile ' <<<"$plan") <= 1)) || return 0
        say "Linking gVisor again, for the tests of upgrades"
        scratch=$(mktemp -d)
        GOBIN=$scratch "${build[@]}" "$RUNSC_MODULE" >&2
        install_whole "$scratch/runsc" "$cached"
        rm -rf "$scratch"
    fi
    export HIBERNAL_RUNSC_RELINKED=$cached
}

# What `hibernal up` needs of the machine.
need_host() {
    need_packages e2fsprogs
    need_runsc
}

# install_from_conda PACKAGE VERSION PREFIX WHAT_ELSE_WILL_DO [PACKAGE=VERSION...]
install_from_conda() {
    command -v micromamba >/dev/null ||
        die "$1 comes from conda-forge, by micromamba: get that from" \
            "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html, or $4"
    say "Installing $1 $2"
    as_root micromamba create --quiet --yes --prefix "$3" --override-channels --channel conda-forge \
        "$1=$2" "${@:5}" >&2 || die "cannot install $1"
}

node_is_fit() {
    local version
    version=$(node --version 2>/dev/null) && at_least "${version#v}" "$NODE_MINIMUM" &&
        command -v npm >/dev/null
}

# Debian 12 and Ubuntu 24.04 have Node.js 18, which is too old for the TypeScript SDK.
need_npm() {
    local prefix=$CACHE/nodejs-$NODE_VERSION
    node_is_fit && return
    PATH=$prefix/bin:$PATH
    node_is_fit && return
    install_from_conda nodejs "$NODE_VERSION" "$prefix" "install Node.js $NODE_MINIMUM or later, with npm"
    # The shell remembers where it found the old one.
    hash -r
    node_is_fit || die "the Node.js in $prefix does not run"
}

need_node_packages() {
    need_npm
    # The tests install the TypeScript SDK from this cache, as they have no network.
    export HIBERNAL_NPM_CACHE=$TARGET/npm
    # npm writes its own copy of the lock file last.
    [[ $ROOT/node_modules/.package-lock.json -nt $ROOT/package-lock.json ]] &&
        [[ -d $HIBERNAL_NPM_CACHE ]] && return
    say "Installing the packages of package.json"
    npm ci --prefix "$ROOT" --cache "$HIBERNAL_NPM_CACHE" --ignore-scripts --loglevel error >&2
}

need_python() {
    local venv=$CACHE/venv requirements=$ROOT/tests/requirements.txt
    export PYTHON=$venv/bin/python
    # The copy is made last, so an interrupted install is done again.
    [[ -x $PYTHON ]] && cmp -s "$requirements" "$venv/requirements.txt" && return
    need_packages python3 python3-venv
    say "Installing Python packages in $venv"
    as_root /usr/bin/python3 -m venv --clear "$venv" || die "cannot create $venv"
    as_root "$PYTHON" -m pip install --quiet --requirement "$requirements" >&2 ||
        die "cannot install $requirements"
    as_root cp "$requirements" "$venv/requirements.txt"
}

# Generates the rest of the Python SDK in place, so that sdk/python/src can be imported.
need_python_sdk() {
    need_python
    "$PYTHON" -B "$ROOT/sdk/python/generate.py" >&2
}

# Sets $KUBERNETES_BIN to the directory of Kubernetes' servers, the kubelet, kubectl, etcd and Helm.
need_kubernetes() {
    local prefix=$CACHE/kubernetes-$KUBERNETES_VERSION
    export KUBERNETES_BIN=${KUBERNETES_BIN:-$prefix/bin}
    need_packages containerd containernetworking-plugins runc
    [[ -x $KUBERNETES_BIN/kube-apiserver ]] && return
    install_from_conda kubernetes-server "$KUBERNETES_VERSION" "$prefix" "set KUBERNETES_BIN to its directory" \
        "kubernetes-client=$KUBERNETES_VERSION" "etcd=$ETCD_VERSION" "kubernetes-helm=$HELM_VERSION"
    [[ -x $KUBERNETES_BIN/kube-apiserver ]] || die "KUBERNETES_BIN names $KUBERNETES_BIN, which has no kube-apiserver"
}

newest_postgres() { compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort --version-sort | tail -n 1; }

# Sets $POSTGRES_BIN to the directory of PostgreSQL's programs. Tests and benchmarks start servers of their own.
need_postgres() {
    local setting=/etc/postgresql-common/createcluster.d/hibernal.conf initdb
    if [[ -z ${POSTGRES_BIN:-} ]]; then
        if [[ -z $(newest_postgres) ]]; then
            # The package would otherwise create a cluster for the system.
            as_root install -D -m 644 /dev/null "$setting"
            as_root tee "$setting" <<<'create_main_cluster = false' >/dev/null
            (need_packages postgresql) || true
            as_root rm "$setting"
        fi
        initdb=$(newest_postgres) || die "cannot install PostgreSQL: set POSTGRES_BIN to the directory of its initdb"
        export POSTGRES_BIN=${initdb%/*}
    fi
    [[ -x $POSTGRES_BIN/initdb ]] || die "POSTGRES_BIN names $POSTGRES_BIN, which has no initdb"
}

# Sets $WEED to SeaweedFS, which the tests use as S3.
need_seaweedfs() {
    local prefix=$CACHE/seaweedfs-$SEAWEEDFS_VERSION
    export WEED=${WEED:-$prefix/bin/weed}
    [[ -x $WEED ]] && return
    install_from_conda seaweedfs "$SEAWEEDFS_VERSION" "$prefix" "set WEED to a weed binary"
    [[ -x $WEED ]] || die "WEED names $WEED, which is not a program"
}

qemu_is_fit() {
    local version
    version=$(qemu-system-x86_64 --version 2>/dev/null) && version=${version#QEMU emulator version } &&
        at_least "${version%%[[:space:]]*}" "$QEMU_MINIMUM"
}

# Debian 12 has QEMU 7.2, and a newer one in its backports. The system's list of sources is left as it is.
need_qemu() {
    qemu_is_fit && return
    if grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then
        local sources=$CACHE/backports.list
        as_root install -D -m 644 /dev/stdin "$sources" <<<'deb http://deb.debian.org/debian bookworm-backports main'
        say "Installing QEMU from bookworm-backports"
        APT_MORE_SOURCES=$sources as_root "$ROOT/scripts/lib/install-packages" -t bookworm-backports qemu-system-x86 >&2
    else
        need_packages qemu-system-x86
    fi
    qemu_is_fit || die "cannot install QEMU $QEMU_MINIMUM or later"
}

# Sets $GUEST_KERNEL to a directory that scripts/guest-kernel has built.
need_guest_kernel() {
    local recipe
    recipe=$(sha256sum <"$ROOT/scripts/guest-kernel")
    export GUEST_KERNEL=${GUEST_KERNEL:-$CACHE/guest-kernel-${recipe:0:12}}
    [[ -e $GUEST_KERNEL/modules.cpio ]] || as_root "$ROOT/scripts/guest-kernel" "$GUEST_KERNEL" >/dev/null
}
