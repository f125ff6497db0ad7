# Add to .gitlab-ci.yml, with your own job after `--`. It expects overlaptrace on the image's PATH.
overlap-gate:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: 0 # The base commit must be in the clone.
  script:
    # In a merged-results pipeline HEAD is a merge with the target's tip, so that is the base.
    - |
      base="${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
    - >
      overlaptrace record --ref "$base" --ref HEAD
      --repeats 5 --stop --out runs/overlap
      -- torchrun --standalone --nproc-per-node 2 examples/ddp_train.py --steps 1000
    - >
      overlaptrace gate "runs/overlap/$base" runs/overlap/HEAD
      --junit gate.xml --html gate.html
  allow_failure:
    exit_codes: 3 # Inconclusive shows as a warning. A regression or unusable input fails.
  artifacts:
    when: always
    paths: [gate.html]
    reports:
      junit: gate.xml
