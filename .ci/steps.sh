# Steps of .ci/run, in the foreground or the background. Each says when it ended, and under `set -e` a failure ends the run.

declare -A step_pids
step_logs=$(mktemp -d)

# step COMMAND...: runs it now.
step() {
  "$@"
  echo "== ${SECONDS}s: passed $*"
}

# start COMMAND...: runs it in the background, in a process group of its own, and keeps its output.
start() {
  local name="$*"
  set -m
  "$@" </dev/null >"$step_logs/${name//\//_}" 2>&1 &
  step_pids[$name]=$!
  set +m
}

# finish COMMAND...: waits for a command that was started, prints its output, and fails if it did.
finish() {
  local name="$*" status=0
  wait "${step_pids[$name]}" || status=$?
  unset 'step_pids[$name]'
  cat "$step_logs/${name//\//_}"
  if [ $status != 0 ]; then
    echo "== ${SECONDS}s: FAILED $name" >&2
    return $status
  fi
  echo "== ${SECONDS}s: passed $name"
}

finish_all() {
  local name
  for name in "${!step_pids[@]}"; do finish "$name"; done
}

# Leaves no process behind. A run that did not wait for a step has not passed.
end_steps() {
  local status=$? name
  for name in "${!step_pids[@]}"; do
    echo "== not finished: $name" >&2
    kill -- "-${step_pids[$name]}" 2>/dev/null || true
    [ $status != 0 ] || status=1
  done
  rm -r "$step_logs"
  exit $status
}
trap end_steps EXIT
