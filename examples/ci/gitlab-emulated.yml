# Judges a merge request for 512 GPUs on runners with none, or one. Add the jobs that you want to
# .gitlab-ci.yml, with your own JOB. They expect overlaptrace on the image's PATH.
.overlap-emulated:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    # In a merged-results pipeline HEAD is a merge with the target's tip, so that is the base.
    - |
      base="${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
    - >
      overlaptrace record --ref "$base" --ref HEAD --emulate 512 --link h100+ib400
      --repeats "$REPEATS" --out runs/overlap -- $JOB
    - >
      overlaptrace gate "runs/overlap/$base" runs/overlap/HEAD $JUDGING --junit gate.xml
  allow_failure:
    exit_codes: 3 # Inconclusive shows as a warning. A regression or unusable input fails.
  artifacts:
    when: always
    reports:
      junit: gate.xml

# With no GPU, times say nothing of the real job, but its calls and bytes are exact.
overlap-no-gpu:
  extends: .overlap-emulated
  variables:
    GIT_DEPTH: 0 # The base commit must be in the clone.
    JOB: python examples/ddp_train.py --steps 1000
    REPEATS: 1
    JUDGING: --budgets-only --max-calls base --max-bytes base --same-order

overlap-one-gpu:
  extends: .overlap-emulated
  tags: [gpu] # One GPU of the cluster's kind.
  variables:
    GIT_DEPTH: 0
    JOB: python examples/ddp_train.py --steps 1000 --cuda
    REPEATS: 5
    JUDGING: ""
