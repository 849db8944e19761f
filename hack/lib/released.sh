# shellcheck shell=bash
# Builds the last release from the history, for the scenario that upgrades from it.
# shellcheck disable=SC2154 # cache comes from tools.sh

RELEASED_COMMIT=7af6423
released=$cache/portway-$RELEASED_COMMIT

# In a target folder of its own: in the checkout's, it would take the place of today's binary.
build_released() {
    local source=$released.source
    [[ -e $released ]] && return
    git cat-file -e "$RELEASED_COMMIT^{commit}" 2>/dev/null ||
        die "the upgrade scenario builds commit $RELEASED_COMMIT, which this checkout lacks; if it is a shallow clone, run 'git fetch --unshallow'"
    say "Building the released commit $RELEASED_COMMIT"
    mkdir -p "$source"
    git archive "$RELEASED_COMMIT" | tar -x -C "$source"
    cargo build --locked --manifest-path "$source/Cargo.toml" --target-dir "$source/target" --package portway
    mv "$source/target/debug/portway" "$released"
    rm -r "$source"
}

need_released() { [[ -e $released ]] || locked build_released; }
