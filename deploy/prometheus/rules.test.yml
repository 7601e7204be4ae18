# promtool test rules deploy/prometheus/rules.test.yml
# Each case lists every alert that fires, so it also shows that the others stay silent.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a healthy worker
    interval: 1m
    input_series:
      - &ready {series: 'bandit_ready{job="b", instance="1"}', values: 1x90}
      - &publishing {series: 'bandit_learner_idle_seconds{job="b", instance="1"}', values: 1x90}
      - &consuming {series: 'bandit_consumed_records_total{job="b", instance="1", topic="i"}', values: 0+1000x90}
      - &impressions {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+1000x90}
      - &clicks {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+100x90}
      - &duplicates {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="duplicate"}', values: 0x90}
      - &usual_join {series: 'bandit_click_join_ratio{job="b", instance="1"}', values: 0.95x90}
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+95x90}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="impressions", reason="invalid"}', values: 0+5x90}
      - {series: 'bandit_consumer_lag_records{job="b", instance="1", topic="i"}', values: 5000+1x90}
      - {series: 'bandit_traffic_mismatch_ratio{job="b", instance="1", experiment="x"}', values: 0x20 0.9x5 0x60}
      - {series: 'bandit_lost_offsets_total{job="b", instance="1"}', values: 0x90}
      - {series: 'bandit_config_refused{job="b", instance="1"}', values: 0x20 1 1 0x60}
    promql_expr_test: &silent
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: a quiet night
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_learner_idle_seconds{job="b", instance="1"}', values: 0x10 0+60x60}
      - {series: 'bandit_consumed_records_total{job="b", instance="1", topic="i"}', values: 0+1000x10 10000x60}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+1000x10 10000x60}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+100x10 1000x60}
    promql_expr_test: *silent

  - name: the learner moves to another worker and back, and one worker is away for a while
    interval: 1m
    input_series:
      - {series: 'bandit_ready{job="b", instance="1"}', values: 1x20 stale _x10 1x40}
      - {series: 'bandit_ready{job="b", instance="2"}', values: 1x20 0 1x50}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+60x20 stale _x3 1500+60x40}
      - {series: 'bandit_read_events_total{job="b", instance="2", stream="clicks"}', values: _x21 1260+60x3 stale}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}
      - expr: round(rate(job_stream:bandit_read_events:max[10m]), 0.01)
        eval_time: 28m
        exp_samples: [{labels: '{job="b", stream="clicks"}', value: 1}]

  - name: one group's workers are gone, and another's are not ready
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_ready{job="gone", instance="1"}', values: 1x10 stale}
      - {series: 'bandit_ready{job="unready", instance="1"}', values: 0x90}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="BanditNoWorker", job="gone"}', value: 1}
          - {labels: '{alertname="BanditNoWorker", job="unready"}', value: 1}

  - name: no worker was ever scraped
    interval: 1m
    input_series: []
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="BanditNoWorker"}', value: 1}]}

  - name: the learner stops publishing
    interval: 1m
    input_series:
      - *ready
      - *consuming
      - {series: 'bandit_learner_idle_seconds{job="b", instance="1"}', values: 0+60x90}
    promql_expr_test: &stale
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="BanditStalePolicy", job="b"}', value: 1}]}

  - name: no worker has the learner
    interval: 1m
    input_series: [*ready, *consuming]
    promql_expr_test: *stale

  - name: lag grows on one topic, and shrinks on another
    interval: 1m
    input_series:
      - *ready
      - *publishing
      - {series: 'bandit_consumer_lag_records{job="b", instance="1", topic="i"}', values: 0+500x90}
      - {series: 'bandit_consumer_lag_records{job="b", instance="1", topic="c"}', values: 0x9 900000-5000x80}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="BanditLagGrowing", job="b", topic="i"}', value: 1}]

  - name: clicks stop
    interval: 1m
    input_series:
      - *ready
      - *impressions
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+100x10 1000x60}
    promql_expr_test: &stalled
      - {expr: *firing, eval_time: 26m, exp_samples: [{labels: '{alertname="BanditClicksStalled", job="b"}', value: 1}]}

  - name: no click has ever come
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+5000x90}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0x90}
    promql_expr_test: *stalled

  - name: clicks are just rare
    interval: 1m
    input_series:
      - *ready
      - *impressions
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 1x30 2x60}
    promql_expr_test: *silent

  - name: clicks stop finding their impressions
    interval: 1m
    input_series:
      - *ready
      - *clicks
      - *duplicates
      - *usual_join
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+95x20 1940+40x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="BanditJoinRateFalling", job="b"}', value: 1}]}

  - name: half of the clicks are repeats
    interval: 1m
    input_series:
      - *ready
      - *clicks
      - *usual_join
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+48x90}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="duplicate"}', values: 0+50x90}
    promql_expr_test: *silent

  - name: a unit test starts, in which most exposures are repeats and most orders are of other users
    interval: 1m
    input_series:
      - *ready
      - *impressions
      - &orders {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+200x90}
      - *duplicates
      - &by_unit {series: 'bandit_unit_experiments{job="b", instance="1"}', values: 1x90}
      - &no_orphan_yet {series: 'bandit_click_join_ratio{job="b", instance="1"}', values: 1x90}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="impressions", reason="duplicate"}', values: 0+900x90}
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+40x90}
    promql_expr_test: *silent

  - name: a unit test is added beside a banner test, and its orders are no longer skipped
    interval: 1m
    input_series:
      - *ready
      - *orders
      - *duplicates
      - *usual_join
      - {series: 'bandit_unit_experiments{job="b", instance="1"}', values: 0x29 1x60}
      - {series: 'bandit_skipped_events_total{job="b", instance="1", stream="clicks"}', values: 0+170x30 5100x60}
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+29x90}
    promql_expr_test: *silent

  - name: orders stop finding their units
    interval: 1m
    input_series:
      - *ready
      - *orders
      - *duplicates
      - *by_unit
      - *no_orphan_yet
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+40x40 1600x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 1h, exp_samples: [{labels: '{alertname="BanditJoinRateFalling", job="b"}', value: 1}]}

  - name: orders are rare, and their topic goes back long before the test
    interval: 1m
    input_series:
      - *ready
      - *by_unit
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+10x90}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 5000x30 5001x60}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="orphan"}', values: 5000x90}
    promql_expr_test: *silent

  - name: counts are a little lower after a hand-over
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 9000+100x20 stale}
      - {series: 'bandit_read_events_total{job="b", instance="2", stream="clicks"}', values: _x21 11100+100x60}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="invalid"}', values: 50x20 stale}
      - {series: 'bandit_dropped_events_total{job="b", instance="2", stream="clicks", reason="invalid"}', values: _x21 49x60}
    promql_expr_test: *silent

  - name: an arm is stopped, the learner moves, and then the arm is disabled
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_arm_stopped{job="b", instance="1", experiment="x", arm="new"}', values: _x10 1x4 stale}
      - {series: 'bandit_arm_stopped{job="b", instance="2", experiment="x", arm="new"}', values: _x17 1x4 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="BanditArmStopped", job="b", experiment="x", arm="new"}', value: 1}]}
      - {expr: *firing, eval_time: 28m, exp_samples: []}

  - name: units cross over until that is mended, while others leave a stopped arm or are too few
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_crossovers_total{job="b", instance="1", experiment="broken"}', values: 0+30x20 600x70}
      - {series: 'bandit_crossover_ratio{job="b", instance="1", experiment="broken"}', values: 0.4x90}
      - {series: 'bandit_crossovers_total{job="b", instance="1", experiment="leaving"}', values: 0+30x90}
      - {series: 'bandit_crossover_ratio{job="b", instance="1", experiment="leaving"}', values: 0.001x90}
      - {series: 'bandit_crossovers_total{job="b", instance="1", experiment="small"}', values: 0 1 2x88}
      - {series: 'bandit_crossover_ratio{job="b", instance="1", experiment="small"}', values: 0.1x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="BanditCrossovers", job="b", experiment="broken"}', value: 1}]}
      - {expr: *firing, eval_time: 85m, exp_samples: []}

  - name: a flood of dead letters
    interval: 1m
    input_series:
      - *ready
      - *impressions
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="impressions", reason="invalid"}', values: 0+50x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="BanditDeadLetters", job="b", stream="impressions"}', value: 1}]

  - name: skipped records do not hide dead letters
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+100000x90}
      - {series: 'bandit_skipped_events_total{job="b", instance="1", stream="impressions"}', values: 0+99000x90}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="impressions", reason="invalid"}', values: 0+50x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="BanditDeadLetters", job="b", stream="impressions"}', value: 1}]

  - name: skipped records do not hide that clicks have stopped
    interval: 1m
    input_series:
      - *ready
      - *impressions
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+600x10 6500+500x60}
      - {series: 'bandit_skipped_events_total{job="b", instance="1", stream="clicks"}', values: 0+500x70}
    promql_expr_test: *stalled

  - name: most clicks are skipped, and then only skipped records come
    interval: 1m
    input_series:
      - *ready
      - *duplicates
      - *usual_join
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+10000x30 309000+9000x60}
      - {series: 'bandit_skipped_events_total{job="b", instance="1", stream="impressions"}', values: 0+9000x90}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+600x30 18500+500x60}
      - {series: 'bandit_skipped_events_total{job="b", instance="1", stream="clicks"}', values: 0+500x90}
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+95x30 2850x60}
    promql_expr_test: *silent

  - name: traffic does not follow one experiment's policy, across a rebalance
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_traffic_mismatch_ratio{job="b", instance="1", experiment="x"}', values: 0.8x9 stale 0.8x60}
      - {series: 'bandit_traffic_mismatch_ratio{job="b", instance="1", experiment="y"}', values: 0.02x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="BanditTrafficMismatch", job="b", experiment="x"}', value: 1}]

  - name: an arm's rate jumps for five minutes
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_rate_jump{job="b", instance="1", experiment="x", arm="a"}', values: _x10 1x5 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="BanditRateJump", job="b", experiment="x", arm="a"}', value: 1}]
      - {expr: *firing, eval_time: 50m, exp_samples: []}

  - name: an experiment is frozen for over a day, and is resumed
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_frozen_seconds{job="b", instance="1", experiment="x"}', values: 85800+60x30 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: [{labels: '{alertname="BanditFrozen", job="b", experiment="x"}', value: 1}]
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: invented names fill the room for experiments
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_experiment_room_used_ratio{job="b", instance="1"}', values: 0.5x9 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: [{labels: '{alertname="BanditTooManyExperiments", job="b"}', value: 1}]

  - name: one feature goes missing, and another is absent now and then
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_unusable_feature_ratio{job="b", instance="1", experiment="x", feature="f"}', values: 0x9 1x60}
      - {series: 'bandit_unusable_feature_ratio{job="b", instance="1", experiment="x", feature="g"}', values: 0.2x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="BanditFeatureUnusable", job="b", experiment="x", feature="f"}', value: 1}]

  - name: input is deleted unread, and a config is refused
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_lost_offsets_total{job="b", instance="1"}', values: 0x10 40x60}
      - {series: 'bandit_config_refused{job="b", instance="1"}', values: 1x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BanditInputLost", job="b"}', value: 1}
          - {labels: '{alertname="BanditConfigRefused", job="b"}', value: 1}

  # Below, a worker is down from minute 20 to minute 200. It has read its backlog before it is scraped again.
  - name: input is lost during an outage, for the first time or again
    interval: 1m
    input_series:
      - *ready
      - &ready_later {series: 'bandit_ready{job="b", instance="2"}', values: _x90 1x200}
      - {series: 'bandit_lost_offsets_total{job="first", instance="1"}', values: 0x19 stale _x179 40x90}
      - {series: 'bandit_lost_offsets_total{job="again", instance="1"}', values: 7x19 stale}
      - {series: 'bandit_lost_offsets_total{job="again", instance="2"}', values: _x200 40x90}
      - {series: 'bandit_lost_offsets_total{job="never scraped", instance="1"}', values: _x200 40x90}
      - {series: 'bandit_lost_offsets_total{job="rebuilt", instance="1"}', values: 90x19 stale _x179 40x90}
      - {series: 'bandit_lost_offsets_total{job="old loss", instance="1"}', values: 7x19 stale _x179 7x90}
      - {series: 'bandit_lost_offsets_total{job="old loss, rebuilt", instance="1"}', values: 7x19 stale _x179 0x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 200m
        exp_samples: &lost
          - {labels: '{alertname="BanditInputLost", job="first"}', value: 1}
          - {labels: '{alertname="BanditInputLost", job="again"}', value: 1}
          - {labels: '{alertname="BanditInputLost", job="never scraped"}', value: 1}
          - {labels: '{alertname="BanditInputLost", job="rebuilt"}', value: 1}
      - {expr: *firing, eval_time: 259m, exp_samples: *lost}
      - {expr: *firing, eval_time: 261m, exp_samples: []}

  - name: a backlog holds dead letters, and clicks that find no impression
    interval: 1m
    input_series:
      - *ready
      - *ready_later
      - &usual_join_before {series: 'bandit_click_join_ratio{job="b", instance="1"}', values: 0.95x19 stale}
      - &backlog {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+100x19 stale _x179 20000+100x40}
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+95x19 stale _x179 9000+95x40}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="invalid"}', values: 0x19 stale _x179 900x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 208m
        exp_samples:
          - {labels: '{alertname="BanditDeadLetters", job="b", stream="clicks"}', value: 1}
          - {labels: '{alertname="BanditJoinRateFalling", job="b"}', value: 1}
      - {expr: *firing, eval_time: 211m, exp_samples: []}

  - name: a backlog is healthy, and the dead letters are older
    interval: 1m
    input_series:
      - *ready
      - *ready_later
      - *usual_join_before
      - *backlog
      - {series: 'bandit_accepted_events_total{job="b", instance="1", stream="clicks"}', values: 0+50x19 stale _x179 18000+95x40}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="clicks", reason="invalid"}', values: 0+50x19 stale _x179 950x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 230m, exp_samples: []}

  - name: clicks stopped during an outage
    interval: 1m
    input_series:
      - *ready
      - *ready_later
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 0+1000x19 stale _x179 200000+1000x40}
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="clicks"}', values: 0+100x19 stale _x179 9000x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 206m, exp_samples: [{labels: '{alertname="BanditClicksStalled", job="b"}', value: 1}]}

  - name: dead letters were counted before the first scrape
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_read_events_total{job="b", instance="1", stream="impressions"}', values: 9000x30}
      - {series: 'bandit_dropped_events_total{job="b", instance="1", stream="impressions", reason="invalid"}', values: 900x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="BanditDeadLetters", job="b", stream="impressions"}', value: 1}]
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: a topic refuses one write
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_trouble{job="b", instance="1", kind="write-refused", subject="p"}', values: _x10 1 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 14m, exp_samples: [{labels: '{alertname="BanditWriteRefused", job="b", subject="p"}', value: 1}]}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: a quota bites now and then, and a failed model and a stall move to another worker
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_trouble{job="b", instance="1", kind="throttled", subject="s"}', values: 1x3 stale _x2 1x3 stale _x2 1x3 stale}
      - {series: 'bandit_trouble{job="b", instance="1", kind="model-failed", subject="x"}', values: _x10 1x2 stale}
      - {series: 'bandit_trouble{job="b", instance="2", kind="model-failed", subject="x"}', values: _x14 1x3 stale}
      - {series: 'bandit_trouble{job="b", instance="1", kind="stalled", subject="i"}', values: _x10 1x2 stale}
      - {series: 'bandit_trouble{job="b", instance="2", kind="stalled", subject="i"}', values: _x14 1x3 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BanditThrottled", job="b"}', value: 1}
          - {labels: '{alertname="BanditModelFailed", job="b", subject="x"}', value: 1}
          - {labels: '{alertname="BanditWorkerStalled", job="b", subject="i"}', value: 1}
      - {expr: *firing, eval_time: 23m, exp_samples: []}

  - name: the schema registry restarts, and later stays away
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_trouble{job="b", instance="1", kind="registry-unavailable", subject="i"}', values: 1 1 stale _x7 1x8 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="BanditRegistryUnavailable", job="b", subject="i"}', value: 1}]}
      - {expr: *firing, eval_time: 22m, exp_samples: []}

  - name: a quota, a failed fit and a stall that soon pass
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_trouble{job="b", instance="1", kind="throttled", subject="s"}', values: _x10 1x8 stale}
      - {series: 'bandit_trouble{job="b", instance="1", kind="model-failed", subject="x"}', values: _x10 1 1 stale}
      - {series: 'bandit_trouble{job="b", instance="1", kind="stalled", subject="i"}', values: _x10 1 1 stale}
    promql_expr_test: *silent

  - name: one serve cannot deliver for a moment, and later for long
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_serve_delivery_failing{job="s", instance="1", topic="c"}', values: 0 1 1 0x6 1x5 0x5}
      - {series: 'bandit_serve_delivery_failing{job="s", instance="2", topic="c"}', values: 0x25}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="BanditServeDeliveryFailing", job="s", topic="c"}', value: 1}]}
      - {expr: *firing, eval_time: 17m, exp_samples: []}

  - name: the assignment store fails now and then, and later for ten minutes
    interval: 1m
    input_series:
      - *ready
      - {series: 'bandit_serve_assignments_total{job="s", instance="1", outcome="kept"}', values: 0+1000x20 20000x9 20000+1000x20}
      - {series: 'bandit_serve_assignments_total{job="s", instance="1", outcome="failed"}', values: 0+2x20 1040+1000x9 10040x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 27m, exp_samples: [{labels: '{alertname="BanditServeAssignmentsFailing", job="s"}', value: 1}]}
      - {expr: *firing, eval_time: 37m, exp_samples: []}
