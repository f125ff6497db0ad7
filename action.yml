name: overlaptrace gate
description: Fail the job when a change exposes more GPU communication or slows the step.
branding:
  icon: activity
  color: blue

inputs:
  base:
    description: >-
      A trace, a folder of traces, a run folder or a saved result to compare with.
      With `command`, a git ref.
    required: true
  candidate:
    description: The same, for the change under test.
    required: true
  command:
    description: >-
      A job to record at both refs with `overlaptrace record --ref`, split at white space.
      Quotes are not read.
    default: ""
  record-arguments:
    description: >-
      More options for `overlaptrace record`, split at white space. To judge many ranks on one GPU
      or none, add for example `--emulate 512 --link h100+ib400`.
    default: --repeats 5 --stop
  config:
    description: The settings file. By default the nearest overlaptrace.toml or pyproject.toml.
    default: ""
  on-inconclusive:
    description: "`pass` or `fail`. By default the settings decide, and else the step fails."
    default: ""
  arguments:
    description: More options for `overlaptrace gate`, split at white space. Quotes are not read.
    default: ""
  junit:
    description: Where to write the result as JUnit XML.
    default: ""
  html:
    description: Where to write the dashboard.
    default: ""

outputs:
  verdict:
    description: "`pass`, `regression`, `inconclusive`, or `error` if nothing could be judged."
    value: ${{ steps.gate.outputs.verdict }}
  markdown:
    description: The path of the result as Markdown, for a pull request comment.
    value: ${{ steps.gate.outputs.markdown }}

runs:
  using: composite
  steps:
    - name: Find or install overlaptrace
      id: install
      shell: bash
      run: |
        if ! program=$(command -v overlaptrace); then
          venv="$RUNNER_TEMP/overlaptrace-venv"
          python3 -m venv "$venv"
          # A container's pins, as in NGC's images, are for its own packages and not for this venv.
          export PIP_CONSTRAINT=/dev/null
          # Judging needs no torch, which is gigabytes, and recording uses the job's own.
          "$venv/bin/python" - "$GITHUB_ACTION_PATH/pyproject.toml" > "$venv/needs.txt" <<'PYTHON'
        import pathlib, sys, tomllib
        project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
        print(*(need for need in project["dependencies"] if not need.startswith("torch")), sep="\n")
        PYTHON
          "$venv/bin/pip" install --quiet --requirement "$venv/needs.txt"
          "$venv/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"
          program="$venv/bin/overlaptrace"
        fi
        echo "program=$program" >> "$GITHUB_OUTPUT"

    - name: Judge the candidate
      id: gate
      shell: bash
      env:
        GATE_PROGRAM: ${{ steps.install.outputs.program }}
        GATE_BASE: ${{ inputs.base }}
        GATE_CANDIDATE: ${{ inputs.candidate }}
        GATE_COMMAND: ${{ inputs.command }}
        GATE_RECORD_ARGUMENTS: ${{ inputs.record-arguments }}
        GATE_CONFIG: ${{ inputs.config }}
        GATE_ON_INCONCLUSIVE: ${{ inputs.on-inconclusive }}
        GATE_ARGUMENTS: ${{ inputs.arguments }}
        GATE_JUNIT: ${{ inputs.junit }}
        GATE_HTML: ${{ inputs.html }}
      run: |
        folder=$(mktemp -d "$RUNNER_TEMP/overlaptrace-gate.XXXXXX")
        read -r -a options <<< "${GATE_ARGUMENTS//$'\n'/ }"
        options+=(--markdown "$folder/gate.md" --json "$folder/gate.json")
        [ -z "$GATE_CONFIG" ] || options+=(--config "$GATE_CONFIG")
        [ -z "$GATE_ON_INCONCLUSIVE" ] || options+=(--on-inconclusive "$GATE_ON_INCONCLUSIVE")
        [ -z "$GATE_JUNIT" ] || options+=(--junit "$GATE_JUNIT")
        [ -z "$GATE_HTML" ] || options+=(--html "$GATE_HTML")

        # Names from a trace reach the log, where the runner must not read them as commands.
        token="overlaptrace-$RANDOM$RANDOM$RANDOM$RANDOM"
        echo "::stop-commands::$token"
        status=0
        if [ -n "$GATE_COMMAND" ]; then
          read -r -a job <<< "${GATE_COMMAND//$'\n'/ }"
          read -r -a recording <<< "${GATE_RECORD_ARGUMENTS//$'\n'/ }"
          recording+=("--ref=$GATE_BASE" "--ref=$GATE_CANDIDATE" --out "$folder/runs")
          [ -z "$GATE_CONFIG" ] || recording+=(--config "$GATE_CONFIG")
          "$GATE_PROGRAM" record "${recording[@]}" -- "${job[@]}" || status=$?
          # Each ref has a folder, whose manifest names that of the base.
          for run in "$folder"/runs/*; do
            if grep -qsF "\"baseline\": \"${run##*/}\"" "$run/manifest.json"; then
              GATE_BASE=$run
            else
              GATE_CANDIDATE=$run
            fi
          done
        fi
        if [ "$status" -eq 0 ]; then
          "$GATE_PROGRAM" gate "${options[@]}" -- "$GATE_BASE" "$GATE_CANDIDATE" || status=$?
        fi
        echo "::$token::"

        verdict=""
        if [ -f "$folder/gate.json" ]; then
          verdict=$(sed -n 's/^  "verdict": "\([a-z]*\)",$/\1/p' "$folder/gate.json")
        fi
        echo "verdict=${verdict:-error}" >> "$GITHUB_OUTPUT"
        if [ -f "$folder/gate.md" ]; then
          echo "markdown=$folder/gate.md" >> "$GITHUB_OUTPUT"
          cat "$folder/gate.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"
