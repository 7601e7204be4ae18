# Give each consumer group a Prometheus job of its own.
groups:
  - name: bandit-worker
    rules:
      # The learner's counters move from worker to worker. A rate is taken only after they are made one series.
      - record: job_stream:bandit_read_events:max
        expr: max by (namespace, job, stream) (bandit_read_events_total)
      - record: job_stream:bandit_accepted_events:max
        expr: max by (namespace, job, stream) (bandit_accepted_events_total)
      - record: job_stream:bandit_skipped_events:max
        expr: max by (namespace, job, stream) (bandit_skipped_events_total) or 0 * job_stream:bandit_read_events:max
      - record: job_stream_reason:bandit_dropped_events:max
        expr: max by (namespace, job, stream, reason) (bandit_dropped_events_total)
      - record: job:bandit_lost_offsets:max
        expr: max by (namespace, job) (bandit_lost_offsets_total)
      - record: job_topic:bandit_consumer_lag_records:sum
        expr: sum by (namespace, job, topic) (bandit_consumer_lag_records)
      # `increase` misses what was counted before its window's first sample, as a backlog is after an outage.
      # These go from the last value before the window, or from zero if there is none or the counts were rebuilt.
      # A count that has fallen by less than half was not rebuilt: that can happen at a hand-over.
      - record: job_stream:bandit_read_events:increase10m
        expr: |
          clamp_min(
            (last_over_time(job_stream:bandit_read_events:max[10m])
              >= last_over_time(job_stream:bandit_read_events:max[1d] offset 10m) / 2)
            - last_over_time(job_stream:bandit_read_events:max[1d] offset 10m), 0)
          or last_over_time(job_stream:bandit_read_events:max[10m])
      - record: job_stream:bandit_accepted_events:increase10m
        expr: |
          clamp_min(
            (last_over_time(job_stream:bandit_accepted_events:max[10m])
              >= last_over_time(job_stream:bandit_accepted_events:max[1d] offset 10m) / 2)
            - last_over_time(job_stream:bandit_accepted_events:max[1d] offset 10m), 0)
          or last_over_time(job_stream:bandit_accepted_events:max[10m])
      - record: job_stream_reason:bandit_dropped_events:increase10m
        expr: |
          clamp_min(
            (last_over_time(job_stream_reason:bandit_dropped_events:max[10m])
              >= last_over_time(job_stream_reason:bandit_dropped_events:max[1d] offset 10m) / 2)
            - last_over_time(job_stream_reason:bandit_dropped_events:max[1d] offset 10m), 0)
          or last_over_time(job_stream_reason:bandit_dropped_events:max[10m])
      - record: job_stream:bandit_skipped_events:increase10m
        expr: |
          clamp_min(
            (last_over_time(job_stream:bandit_skipped_events:max[10m])
              >= last_over_time(job_stream:bandit_skipped_events:max[1d] offset 10m) / 2)
            - last_over_time(job_stream:bandit_skipped_events:max[1d] offset 10m), 0)
          or last_over_time(job_stream:bandit_skipped_events:max[10m])
      # What was skipped is another program's traffic, so it is in no share.
      - record: job_stream:bandit_own_events:max
        expr: job_stream:bandit_read_events:max - job_stream:bandit_skipped_events:max
      - record: job_stream:bandit_own_events:increase10m
        expr: job_stream:bandit_read_events:increase10m - job_stream:bandit_skipped_events:increase10m
      # Plain `increase`, so that the clicks in a backlog do not hide that there are none now.
      - record: job_stream:bandit_own_events:recent10m
        expr: increase(job_stream:bandit_read_events:max[10m]) - increase(job_stream:bandit_skipped_events:max[10m])
      # Clicks that wait count against this at once, long before they become orphans.
      - record: job:bandit_joinable_clicks:increase10m
        expr: |
          sum by (namespace, job) (job_stream:bandit_own_events:increase10m{stream="clicks"})
          - sum by (namespace, job) (
            job_stream_reason:bandit_dropped_events:increase10m{stream="clicks", reason=~"duplicate|invalid"}
          )
      - record: job:bandit_click_join:ratio10m
        expr: |
          sum by (namespace, job) (job_stream:bandit_accepted_events:increase10m{stream="clicks"})
          / (job:bandit_joinable_clicks:increase10m > 0)
      # Clicks that joined nothing are left out: a topic of orders may go back long before the first exposure.
      - record: job:bandit_joined_clicks:max
        expr: |
          sum by (namespace, job) (job_stream:bandit_own_events:max{stream="clicks"})
          - sum by (namespace, job) (job_stream_reason:bandit_dropped_events:max{stream="clicks", reason=~"orphan|late"})
          or sum by (namespace, job) (job_stream:bandit_own_events:max{stream="clicks"})
      # With no such click, one in a thousand is assumed, so that a wrong topic is noticed too.
      - record: job:bandit_clicks_per_impression:ratio
        expr: |
          (job:bandit_joined_clicks:max > 0)
          / sum by (namespace, job) (job_stream:bandit_own_events:max{stream="impressions"} > 0)
          or 0.001 * group by (namespace, job) (job_stream:bandit_read_events:max)

      - alert: BanditNoWorker
        expr: |
          group by (namespace, job) (last_over_time(bandit_ready[1d]))
          unless group by (namespace, job) (bandit_ready == 1)
          or absent_over_time(bandit_ready[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No bandit worker is ready, so policies are frozen.
          runbook: docs/runbook.md#banditnoworker

      - alert: BanditStalePolicy
        expr: |
          (
            sum by (namespace, job) (increase(bandit_consumed_records_total[5m])) > 0
            or sum by (namespace, job) (job_topic:bandit_consumer_lag_records:sum) > 0
          )
          unless min by (namespace, job) (bandit_learner_idle_seconds) < 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Events are arriving, but the learner publishes nothing.
          runbook: docs/runbook.md#banditstalepolicy

      - alert: BanditLagGrowing
        expr: |
          job_topic:bandit_consumer_lag_records:sum > 1000
          and deriv(job_topic:bandit_consumer_lag_records:sum[10m]) > 0
          and job_topic:bandit_consumer_lag_records:sum
            > 1.1 * avg_over_time(job_topic:bandit_consumer_lag_records:sum[1h])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The workers are falling behind on {{ $labels.topic }}.
          runbook: docs/runbook.md#banditlaggrowing

      - alert: BanditClicksStalled
        expr: |
          sum by (namespace, job) (job_stream:bandit_own_events:recent10m{stream="impressions"})
          * job:bandit_clicks_per_impression:ratio > 20
          and sum by (namespace, job) (job_stream:bandit_own_events:recent10m{stream="clicks"}) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Impressions are arriving, but clicks have stopped.
          runbook: docs/runbook.md#banditclicksstalled

      # In a unit experiment, the clicks of users who are in no test wait for long and then are orphans. So the
      # usual share is taken from the last hours, and only once the same tests have run for that long.
      - alert: BanditJoinRateFalling
        expr: |
          job:bandit_click_join:ratio10m
          < 0.8 * max by (namespace, job) (max_over_time(bandit_click_join_ratio[6h]))
          and job:bandit_joinable_clicks:increase10m > 50
          unless max by (namespace, job) (max_over_time(bandit_unit_experiments[6h])) > 0
          or
          job:bandit_click_join:ratio10m < 0.5 * avg_over_time(job:bandit_click_join:ratio10m[6h])
          and job:bandit_joinable_clicks:increase10m * avg_over_time(job:bandit_click_join:ratio10m[6h]) > 50
          and max by (namespace, job) (max_over_time(bandit_unit_experiments[6h]))
            == (min by (namespace, job) (min_over_time(bandit_unit_experiments[6h])) > 0)
        for: 8m # less than the 10 minutes for which a backlog shows
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of clicks find their impression.
          runbook: docs/runbook.md#banditjoinratefalling

      - alert: BanditDeadLetters
        expr: |
          sum without (reason) (job_stream_reason:bandit_dropped_events:increase10m{reason="invalid"} >= 10)
          / job_stream:bandit_own_events:increase10m > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.stream }} are invalid."
          runbook: docs/runbook.md#banditdeadletters

      # Averaged, so that the gap at a rebalance does not start the wait again.
      - alert: BanditTrafficMismatch
        expr: max by (namespace, job, experiment) (avg_over_time(bandit_traffic_mismatch_ratio[2m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The traffic of {{ $labels.experiment }} does not follow the policies that were served.
          runbook: docs/runbook.md#bandittrafficmismatch

      # Held for a while, since honest traffic soon follows a bot to its arm and hides the jump.
      - alert: BanditRateJump
        expr: max by (namespace, job, experiment, arm) (max_over_time(bandit_rate_jump[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.experiment }}, the rate of {{ $labels.arm }} has jumped implausibly.
          runbook: docs/runbook.md#banditratejump

      - alert: BanditFrozen
        expr: max by (namespace, job, experiment) (max_over_time(bandit_frozen_seconds[5m])) > 86400
        labels: {severity: warning}
        annotations:
          summary: The weights of {{ $labels.experiment }} have been frozen for over a day.
          runbook: docs/runbook.md#banditfrozen

      - alert: BanditTooManyExperiments
        expr: max by (namespace, job) (max_over_time(bandit_experiment_room_used_ratio[5m])) > 0.9
        labels: {severity: warning}
        annotations:
          summary: Templates have started nearly as many experiments as the learner can hold.
          runbook: docs/runbook.md#bandittoomanyexperiments

      - alert: BanditArmStopped
        expr: max by (namespace, job, experiment, arm) (max_over_time(bandit_arm_stopped[5m])) == 1
        labels: {severity: warning}
        annotations:
          summary: A guardrail has stopped {{ $labels.arm }} in {{ $labels.experiment }}.
          runbook: docs/runbook.md#banditarmstopped

      # The ratio is since the start, so the last line lets the alert end once the cause is mended.
      - alert: BanditCrossovers
        expr: |
          max by (namespace, job, experiment) (max_over_time(bandit_crossover_ratio[5m])) > 0.05
          and max by (namespace, job, experiment) (max_over_time(bandit_crossovers_total[5m])) >= 20
          and max by (namespace, job, experiment) (delta(bandit_crossovers_total[1h])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The units of {{ $labels.experiment }} do not stay on their arms.
          runbook: docs/runbook.md#banditcrossovers

      - alert: BanditFeatureUnusable
        expr: max by (namespace, job, experiment, feature) (avg_over_time(bandit_unusable_feature_ratio[2m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most impressions of {{ $labels.experiment }} have no usable {{ $labels.feature }}.
          runbook: docs/runbook.md#banditfeatureunusable

      # Input is mostly lost while the workers are down, so the value to compare with may be days old.
      - alert: BanditInputLost
        expr: |
          last_over_time(job:bandit_lost_offsets:max[1h]) > 0
          unless last_over_time(job:bandit_lost_offsets:max[1h]) == last_over_time(job:bandit_lost_offsets:max[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: Input was deleted before it was read, so the counts are incomplete.
          runbook: docs/runbook.md#banditinputlost

      - alert: BanditConfigRefused
        expr: max by (namespace, job) (bandit_config_refused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker refused the changed config, and runs on an older one.
          runbook: docs/runbook.md#banditconfigrefused

      # Each trouble is looked for over some minutes, since it may come and go, or move to another worker.
      - alert: BanditWriteRefused
        expr: max by (namespace, job, subject) (max_over_time(bandit_trouble{kind="write-refused"}[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: Kafka refuses what the workers write to {{ $labels.subject }}.
          runbook: docs/runbook.md#banditwriterefused

      - alert: BanditThrottled
        expr: max by (namespace, job) (max_over_time(bandit_trouble{kind="throttled"}[5m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A broker's quota is slowing the workers.
          runbook: docs/runbook.md#banditthrottled

      - alert: BanditModelFailed
        expr: max by (namespace, job, subject) (max_over_time(bandit_trouble{kind="model-failed"}[2m])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The model of {{ $labels.subject }} cannot be fitted, so its policy is frozen.
          runbook: docs/runbook.md#banditmodelfailed

      - alert: BanditWorkerStalled
        expr: max by (namespace, job, subject) (max_over_time(bandit_trouble{kind="stalled"}[2m])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A worker makes no progress on {{ $labels.subject }}, which has unread records.
          runbook: docs/runbook.md#banditworkerstalled

      - alert: BanditRegistryUnavailable
        expr: max by (namespace, job, subject) (max_over_time(bandit_trouble{kind="registry-unavailable"}[2m])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Records of {{ $labels.subject }} wait for a schema that the registry does not give.
          runbook: docs/runbook.md#banditregistryunavailable

      # These need a job that scrapes `serve`.
      - alert: BanditServeDeliveryFailing
        expr: max by (namespace, job, topic) (bandit_serve_delivery_failing) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: serve cannot write to {{ $labels.topic }}, and will drop events once its queue is full.
          runbook: docs/runbook.md#banditservedeliveryfailing

      - alert: BanditServeAssignmentsFailing
        expr: |
          sum by (namespace, job) (rate(bandit_serve_assignments_total{outcome="failed"}[5m]))
          / sum by (namespace, job) (rate(bandit_serve_assignments_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The assignment store is failing, so units may be shown another arm than their own.
          runbook: docs/runbook.md#banditserveassignmentsfailing
