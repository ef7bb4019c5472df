# Generated from deploy/chart by deploy/generate. Do not edit. Apply crds/ first.
---
# Source: yardmaster/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "yardmaster-system"
  labels:
    pod-security.kubernetes.io/enforce: restricted

---
# Source: yardmaster/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: yardmaster
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080 }]

---
# Source: yardmaster/templates/deployments.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  # Neither a single replica nor a broken one may block a node's drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: yardmaster
      app.kubernetes.io/component: hub

---
# Source: yardmaster/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
---
# Source: yardmaster/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: yardmaster-config
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    leaderElect: true
    listen: 0.0.0.0:8080
    log:
      format: json
    namespace: yardmaster-system

---
# Source: yardmaster/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [backupschedules, releasecalendars, releasefreezes, releaseschedules, reportsources]
    verbs: [get, list, watch]
  # Schedules create releases and, with Replace, cancel them. A calendar's history deletes them.
  # The hub patches in a sealed release's mark and finalizers. As it has `seal` and not `update`, the
  # admission policy keeps it from changing a spec.
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [get, list, watch, create, patch, delete, cancel, seal]
  - apiGroups: [yardmaster.dev]
    resources: [deploymentrecords]
    verbs: [get, list, watch, create, update]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets]
    verbs: [list, watch, update]
  - apiGroups: [yardmaster.dev]
    resources: [clusterplacementpolicies, placementpolicies, releaserevisions, schedulerwebhooks, schedulingprofiles]
    verbs: [list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [workerclusters]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [yardmaster.dev]
    resources: [pipelinerunreports]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [yardmaster.dev]
    resources: [runlogs]
    verbs: [list, watch, create, delete]
  - apiGroups: [yardmaster.dev]
    resources: [releasegroups]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [yardmaster.dev]
    resources:
      - backupbuckets/status
      - backupschedules/status
      - releaseactions/status
      - releasecalendars/status
      - releaseevents/status
      - releasefreezes/status
      - releasegroups/status
      - releaseschedules/status
      - reportsources/status
      - runlogs/status
      - workerclusters/status
    verbs: [update]
  # Namespaces' labels, for a freeze's namespaceSelector, templates, and followers.
  - apiGroups: [""]
    resources: [namespaces, configmaps]
    verbs: [list, watch]
  # Followers. The cluster need not have these kinds.
  - apiGroups: [tekton.dev]
    resources: [pipelines, tasks, stepactions]
    verbs: [list, watch]
  # A gate with an approvalPolicy is shut unless the admission policies are installed.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: yardmaster/templates/rbac.yaml
# Bound one namespace at a time, never across the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-secrets
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
---
# Source: yardmaster/templates/restorers.yaml
# The admission policy asks for this verb. The right to create what is restored comes from elsewhere.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-restore
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [restore]

---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-view
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-release
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [create]
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [create, update, patch, delete, cancel, retry]
  # A schedule creates and cancels releases, so it takes no less.
  - apiGroups: [yardmaster.dev]
    resources: [releaseschedules]
    verbs: [create, update, patch, delete]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-approve
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [create]
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [approve]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-operate
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [create]
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [cancel, retry, skip, rollback, goback, unpin, expedite, amend]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-configure
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [create]
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [amend]
  - apiGroups: [yardmaster.dev]
    resources: [placementpolicies, releasecalendars, reportsources]
    verbs: [create, update, patch, delete]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-logs
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources:
      - deploymentrecords
      - pipelinerunreports
      - placementpolicies
      - releaseactions
      - releasecalendars
      - releaseevents
      - releasegroups
      - releaseschedules
      - reportsources
    verbs: [get, list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [runlogs]
    verbs: [get, list, watch, create, delete]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-shared-calendars
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [releasecalendars]
    verbs: [get, list, watch]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-fleet-view
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets, backupschedules, clusterplacementpolicies, releasefreezes, schedulingprofiles, workerclusters]
    verbs: [get, list, watch]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-freeze
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [releasefreezes]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-fleet-admin
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [clusterplacementpolicies, releasefreezes, schedulerwebhooks, schedulingprofiles, workerclusters]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: yardmaster/templates/tenant-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-backup-admin
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets, backupschedules]
    verbs: [get, list, watch, create, update, patch, delete]

---
# Source: yardmaster/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yardmaster
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster}
subjects:
  - kind: ServiceAccount
    name: yardmaster
    namespace: "yardmaster-system"
---
# Source: yardmaster/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
rules:
  # The hub's id.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create]
  # Where it has copied followers to.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yardmaster-followers]
    verbs: [patch]
  # What sealed releases run.
  - apiGroups: [yardmaster.dev]
    resources: [releaserevisions]
    verbs: [create, delete]
  # The templates of those that come from a Secret, and the finalizer on a bucket's Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, patch]
---
# Source: yardmaster/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: yardmaster}
subjects:
  - kind: ServiceAccount
    name: yardmaster
    namespace: "yardmaster-system"
---
# Source: yardmaster/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: yardmaster-secrets
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster-secrets}
subjects:
  - kind: ServiceAccount
    name: yardmaster
    namespace: "yardmaster-system"

---
# Source: yardmaster/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  # Each pod has metrics of its own, so there is nothing to balance.
  clusterIP: None
  selector:
    app.kubernetes.io/name: yardmaster
  ports:
    - {name: http, port: 8080, targetPort: http}

---
# Source: yardmaster/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: yardmaster
  namespace: "yardmaster-system"
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  # A standby is ready without having led, so give each new pod a moment to fail.
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: yardmaster
      app.kubernetes.io/component: hub
  template:
    metadata:
      labels:
        app.kubernetes.io/component: hub
        app.kubernetes.io/name: yardmaster
      annotations:
        checksum/config: 736c4d1f86af0497ddcebc9f28357c4d15cc00ccab4166f519d3671e8df12838
    spec:
      serviceAccountName: yardmaster
      # The pause container is then the first process, and reaps what a killed exec plugin leaves behind.
      shareProcessNamespace: true
      # A Service called yardmaster would otherwise set YARDMASTER_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: "kubernetes.io/hostname"
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: yardmaster
              app.kubernetes.io/component: hub
        - topologyKey: "topology.kubernetes.io/zone"
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: yardmaster
              app.kubernetes.io/component: hub
      containers:
        - name: yardmaster
          image: "yardmaster:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --config=/etc/yardmaster/config.yaml
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Shows a mistake in the config file in the pod's status.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/yardmaster, readOnly: true}
      volumes:
        - name: config
          configMap: {name: yardmaster-config}
---
# Source: yardmaster/templates/admission-policy.yaml
# Without this, anyone who may create a ReleaseAction may take any action, in anyone's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-release-actions
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [yardmaster.dev]
        apiVersions: ["*"]
        resources: [releaseactions]
        operations: [CREATE]
  matchConditions:
    # A restore puts back other people's actions. The hub does not see them until they have their answers.
    - name: not-a-restore
      expression: >-
        !(has(object.metadata.labels) && 'yardmaster.dev/restoring' in object.metadata.labels &&
        authorizer.group('yardmaster.dev').resource('releaseactions').check('restore').allowed())
  variables:
    - name: action
      expression: object.spec.action.lowerAscii()
    - name: verb
      expression: >-
        variables.action == 'reject' ? 'approve' : variables.action in ['pause', 'resume'] ? 'patch' : variables.action
    - name: isConsole
      expression: request.userInfo.username == 'system:serviceaccount:yardmaster-system:yardmaster-console'
  validations:
    - expression: has(object.spec.via) == variables.isConsole
      message: "the console, and nobody else, sets spec.via"
      reason: Forbidden
    - expression: "!variables.isConsole || !object.spec.by.startsWith('system:')"
      message: "the console acts only for people"
      reason: Forbidden
    - expression: object.spec.by == request.userInfo.username || variables.isConsole
      messageExpression: "'spec.by must be your own user name: set it to ' + request.userInfo.username"
      reason: Forbidden
    # A policy cannot ask about another user, so the console has asked this about the person itself.
    - expression: >-
        variables.isConsole || authorizer.group('yardmaster.dev').resource('releaseevents')
        .namespace(request.namespace).name(object.spec.release).check(variables.verb).allowed()
      messageExpression: >-
        'you may not ' + variables.action + ' release ' + object.spec.release +
        ': ask for a role with the verb ' + variables.verb + ' on releaseevents'
      reason: Forbidden
---
# Source: yardmaster/templates/admission-policy.yaml
# Without this, anyone who may write a release may do so in anyone's name, and take its mark and finalizers off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-releases
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    # A write to the status changes nothing else.
    resourceRules:
      - apiGroups: [yardmaster.dev]
        apiVersions: ["*"]
        resources: [releaseevents, releaseschedules]
        operations: [CREATE, UPDATE]
  # Each is worked out only if a rule gets to it. One expression can afford two questions to the authorizer.
  variables:
    - name: user
      expression: request.userInfo.username
    - name: isConsole
      expression: request.userInfo.username == 'system:serviceaccount:yardmaster-system:yardmaster-console'
    - name: isRelease
      expression: request.resource.resource == 'releaseevents'
    - name: isNew
      expression: request.operation == 'CREATE'
    - name: isRestorer
      expression: authorizer.group('yardmaster.dev').resource('releaseevents').check('restore').allowed()
    - name: maySeal
      expression: authorizer.group('yardmaster.dev').resource('releaseevents').check('seal').allowed()
    - name: mayImport
      expression: >-
        authorizer.group('yardmaster.dev').resource('releaseevents').namespace(request.namespace).check('import').allowed()
    - name: mayUpdate
      expression: authorizer.requestResource.check('update').allowed()
    - name: isAuthor
      expression: >-
        object.spec.?requestedBy.orValue('') == variables.user || variables.user in object.spec.?authors.orValue([])
    - name: mark
      expression: object.metadata.?annotations[?'yardmaster.dev/sealed'].orValue('')
    - name: oldMark
      expression: oldObject.metadata.?annotations[?'yardmaster.dev/sealed'].orValue('')
    # The hub holds such a release, and believes none of the names in it.
    - name: isRestored
      expression: variables.mark == object.metadata.name || variables.isRestorer
    - name: changedFields
      expression: >-
        object.spec.filter(field, !(field in oldObject.spec) || object.spec[field] != oldObject.spec[field]) +
        oldObject.spec.filter(field, !(field in object.spec))
  validations:
    - expression: >-
        !variables.isRelease || !variables.isNew || object.spec.?requestedBy.orValue(variables.user) == variables.user ||
        variables.isConsole || has(object.spec.goBack) || variables.isRestored
      messageExpression: "'spec.requestedBy must be your own user name: set it to ' + variables.user"
      reason: Forbidden
    - expression: >-
        !variables.isRelease || !variables.isNew || !has(object.spec.via) || variables.isConsole || variables.isRestored
      message: "only the console sets spec.via: remove it"
      reason: Forbidden
    - expression: >-
        !variables.isConsole ||
        (variables.isNew ? has(object.spec.via) && !object.spec.?requestedBy.orValue('system:').startsWith('system:')
        : variables.changedFields.all(field, field == 'paused'))
      message: "the console creates releases only for people and with spec.via, and changes only spec.paused"
      reason: Forbidden
    # The hub creates such a release in the name of whoever went back.
    - expression: >-
        !variables.isRelease || !variables.isNew || !has(object.spec.goBack) || variables.maySeal || variables.isRestored
      message: "only the hub may set spec.goBack: use `yardmaster release rollback --to`"
      reason: Forbidden
    # The hub refuses an import that was restored without its status.
    - expression: >-
        !variables.isRelease || !has(object.spec.imported) ||
        (variables.isNew ? variables.mark == object.metadata.name : size(variables.changedFields) == 0) ||
        variables.mayImport || variables.isRestorer
      message: "you may not import a release: ask for a role with the verb import on releaseevents"
      reason: Forbidden
    - expression: >-
        !variables.isRelease || !variables.isNew || has(object.spec.requestedBy) ||
        size(object.spec.?authors.orValue([])) == 0 || variables.isAuthor || variables.isRestored
      messageExpression: "'a release that names authors must name you too: set spec.requestedBy to ' + variables.user"
      reason: Forbidden
    # `time` is a param, and chooses those of the calendar's hours. `runAfter` can move it.
    - expression: >-
        !variables.isRelease || variables.isNew || variables.isAuthor ||
        !variables.changedFields.exists(field, field in ['params', 'time', 'runAfter', 'authors'])
      messageExpression: >-
        'whoever changes the params, time, runAfter or authors of a release is one of its authors: add ' +
        variables.user + ' to spec.authors'
      reason: Forbidden
    - expression: >-
        variables.isRelease || variables.isAuthor ||
        (variables.isNew ? variables.isRestorer : variables.changedFields.all(field, field == 'suspend'))
      messageExpression: "'whoever writes a schedule is one of its authors: add ' + variables.user + ' to spec.authors'"
      reason: Forbidden
    - expression: >-
        !variables.isRelease || variables.isNew || variables.mark == variables.oldMark ||
        variables.maySeal || variables.isRestorer
      message: >-
        only the hub and restorers may change the annotation yardmaster.dev/sealed: leave it as it is, and apply or
        patch the release rather than replace it
      reason: Forbidden
    - expression: >-
        !variables.isRelease || variables.isNew ||
        ['yardmaster.dev/release', 'yardmaster.dev/archive'].all(name,
        (name in object.metadata.?finalizers.orValue([])) == (name in oldObject.metadata.?finalizers.orValue([]))) ||
        variables.maySeal || variables.isRestorer
      message: >-
        only the hub and restorers may change the finalizers yardmaster.dev/release and yardmaster.dev/archive: leave
        them as they are. The hub removes them once the release has ended, which `yardmaster release cancel` hastens
      reason: Forbidden
    # With that label, its runs would go on unseen.
    - expression: >-
        !variables.isRelease || variables.isNew || variables.oldMark != object.metadata.name ||
        !object.metadata.?labels[?'yardmaster.dev/restoring'].hasValue() ||
        oldObject.metadata.?labels[?'yardmaster.dev/restoring'].hasValue() || variables.isRestorer
      message: "the label yardmaster.dev/restoring would hide this sealed release from the hub: leave it off"
      reason: Forbidden
    # The hub needs `patch` for the mark and the finalizers, and RBAC cannot limit that to them.
    - expression: >-
        !variables.isRelease || variables.isNew || size(variables.changedFields) == 0 ||
        !variables.maySeal || variables.mayUpdate
      message: "the verb seal is for the hub, which may not change a release's spec: ask for the verb update too"
      reason: Forbidden
---
# Source: yardmaster/templates/admission-policy.yaml
# Without this, anyone who may write a release may hide it from the hub, or say that it is archived when it is not.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-retirement
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: yardmaster.dev/retired, operator: Exists}]
    resourceRules:
      - apiGroups: [yardmaster.dev]
        apiVersions: ["*"]
        resources: [releaseevents, releaseactions, pipelinerunreports]
        operations: [CREATE, UPDATE]
  variables:
    - name: isUnchanged
      expression: >-
        request.operation == 'UPDATE' &&
        object.metadata.?labels[?'yardmaster.dev/retired'] == oldObject.metadata.?labels[?'yardmaster.dev/retired'] &&
        object.metadata.?annotations[?'yardmaster.dev/archived'] ==
        oldObject.metadata.?annotations[?'yardmaster.dev/archived']
    # Another tool's restore. The hub takes the label off if the release comes back without its status.
    - name: isRestoredRelease
      expression: >-
        request.operation == 'CREATE' && request.resource.resource == 'releaseevents' &&
        object.metadata.?annotations[?'yardmaster.dev/sealed'].orValue('') == object.metadata.name
  validations:
    - expression: >-
        variables.isUnchanged || variables.isRestoredRelease ||
        ['seal', 'restore'].exists(verb, authorizer.group('yardmaster.dev').resource('releaseevents').check(verb).allowed())
      message: >-
        only the hub and restorers may set the label yardmaster.dev/retired or the annotation yardmaster.dev/archived:
        remove them from a copy, and otherwise leave them as they are
      reason: Forbidden
---
# Source: yardmaster/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-release-actions
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: yardmaster-release-actions
  validationActions: [Deny]
---
# Source: yardmaster/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-releases
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: yardmaster-releases
  validationActions: [Deny]
---
# Source: yardmaster/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-retirement
  labels:
    app.kubernetes.io/name: yardmaster
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: yardmaster-retirement
  validationActions: [Deny]
