# shellcheck shell=bash
# Times the stages of a run.

stage_times=$(mktemp)
trap 'rm -f "$stage_times"' EXIT

note_time() { printf '%4d:%02d  %s\n' $(($2 / 60)) $(($2 % 60)) "$1" >>"$stage_times"; }

# stage TITLE COMMAND...: a command that fails ends the shell, as anywhere else.
stage() {
    local start=$SECONDS
    say "$1"
    "${@:2}"
    note_time "$1" $((SECONDS - start))
}

print_times() {
    note_time "Total" "$SECONDS"
    say "Minutes and seconds"
    cat "$stage_times"
}
