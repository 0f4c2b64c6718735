# Example rules for Prometheus. Set each `for` to how long an outage may last before somebody should look.
groups:
  - name: hourglass
    rules:
      - alert: HourglassReadingsLost
        expr: increase(hourglass_gaps_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A circuit at {{ $labels.instance }} has a gap; `hourglass status` there names it"
      - alert: HourglassReadingsDropped
        expr: increase(hourglass_dropped_items_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The buffer of {{ $labels.instance }} is full, and its oldest readings are being dropped"
      - alert: HourglassMessagesRejected
        expr: increase(hourglass_rejected_items_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot accept some MQTT messages; an admin can read them there on the topic $rejected"
      - alert: HourglassReadingsDiscarded
        expr: increase(hourglass_discarded_items_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A proxy of {{ $labels.instance }} discarded readings; `hourglass status` there says which, and why"
      - alert: HourglassLinkDown
        expr: hourglass_link_up == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not reached {{ $labels.peer }} for 30 minutes"
      - alert: HourglassBacklogOld
        expr: hourglass_backlog_age_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "Readings have waited at {{ $labels.instance }} for over an hour"
      - alert: HourglassBufferFilling
        expr: hourglass_buffer_full_in_seconds
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The buffer of {{ $labels.instance }} is over half full, mostly for the {{ $labels.kind }} {{ $labels.holder }}, with {{ $value | humanizeDuration }} left"
      - alert: HourglassBufferFull
        expr: hourglass_buffer_held_bytes > 0.8 * hourglass_buffer_limit_bytes
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The buffer of {{ $labels.instance }} is nearly full; `hourglass status` there names the cause"
      - alert: HourglassIdempotencyKeysFilling
        expr: hourglass_idempotency_keys_full_in_seconds
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over half of the idempotency keys of {{ $labels.instance }} are in use, most by {{ $labels.holder }}, with {{ $value | humanizeDuration }} left"
      - alert: HourglassMqttCrowded
        expr: hourglass_mqtt_largest_held
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Half or more of the MQTT {{ $labels.resource }} of {{ $labels.instance }} are in use, {{ $value }} by {{ $labels.holder }}"
      - alert: HourglassMqttFilling
        expr: hourglass_mqtt_full_in_seconds
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Half or more of the MQTT {{ $labels.resource }} of {{ $labels.instance }} are in use, most by {{ $labels.holder }}, with {{ $value | humanizeDuration }} left"
      - alert: HourglassApiCrowded
        expr: >-
          hourglass_api_connections / hourglass_api_connections_limit >= 0.5
          or hourglass_api_memory_bytes / hourglass_api_memory_limit_bytes >= 0.5
          or hourglass_api_body_memory_bytes / hourglass_api_body_memory_limit_bytes >= 0.5
          or increase(hourglass_api_evicted_connections_total[10m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The API of {{ $labels.instance }} is running short of room; `hourglass status` there names the client"
      - alert: HourglassDiskTooSmall
        expr: hourglass_disk_available_bytes < hourglass_buffer_limit_bytes - hourglass_buffer_used_bytes
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} would fill before its buffer does"
      - alert: HourglassSyncsSlow
        expr: histogram_quantile(0.99, rate(hourglass_sync_duration_seconds_bucket[10m])) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Syncs at {{ $labels.instance }} take over a second; its disk may be wearing out"
