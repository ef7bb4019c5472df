# Apply to the management cluster: the calendar of docs/merge-to-production.md, which the namespace `platform` shares
# with all teams, and the policy that chooses its production workers.
apiVersion: v1
kind: Namespace
metadata:
  name: platform
---
apiVersion: yardmaster.dev/v1alpha1
kind: ReleaseCalendar
metadata:
  name: golden
  namespace: platform
  labels: {yardmaster.dev/shared: "true"}
spec:
  timeZone: Europe/Berlin
  inputs:
    - {name: version, required: true, pattern: '^\d+\.\d+\.\d+$'}
    - {name: migrate, type: boolean, default: "false"}
  params: [{name: _cluster, value: build-eu}]
  runDefaults: {taskRunTemplate: {serviceAccountName: deployer}, timeouts: {pipeline: 30m}}
  environments:
    - {name: staging, cluster: staging-eu}
    - name: production
      placement: regions
      approval: Required
      approvalPolicy: {count: 2}
      window:
        weekdays: [{from: mon, to: thu}]
        hours: [{from: "09:30", to: 16}]
        holidays: [{configMap: company, key: holidays.ics}]
  pipelines:
    - name: build
      pipelineRef:
        resolver: git
        params:
          - {name: url, value: "https://git.example.com/platform/pipelines.git"}
          - {name: revision, value: v1.0.0}
          - {name: pathInRepo, value: build.yaml}
    - {name: unit, needs: [build], pipelineRef: {name: unit}}
    - {name: scan, needs: [build], pipelineRef: {name: scan}}
    - {name: preview, needs: [unit, scan], environment: staging, pipelineRef: {name: deploy}}
    - {name: migrate, environment: production, when: params.migrate, goBackPolicy: Skip, pipelineRef: {name: migrate}}
    - {name: deploy, environment: production, pipelineRef: {name: deploy}, rollbackRef: {name: deploy}}
  finally:
    - {name: teardown, pipelineRef: {name: teardown}}
---
apiVersion: yardmaster.dev/v1alpha1
kind: PlacementPolicy
metadata:
  name: regions
  namespace: platform
spec:
  # Run each stage on every worker with the label `tier: prod`, on one at a time.
  schedulingMode: Duplicate
  clusterAffinity:
    - matchExpressions:
        - {key: tier, operator: In, values: [prod]}
  rollout: {maxParallel: 1}
