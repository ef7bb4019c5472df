{{- if .Values.admissionPolicy.enabled }}
# Without this, anyone who may create a ReleaseAction may take any action, in anyone's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-release-actions
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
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
      expression: request.userInfo.username == {{ include "yardmaster.consoleUser" . | squote }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-release-actions
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  policyName: yardmaster-release-actions
  validationActions: [Deny]
---
# Without this, anyone who may write a release may do so in anyone's name, and take its mark and finalizers off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-releases
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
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
      expression: request.userInfo.username == {{ include "yardmaster.consoleUser" . | squote }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-releases
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  policyName: yardmaster-releases
  validationActions: [Deny]
---
# Without this, anyone who may write a release may hide it from the hub, or say that it is archived when it is not.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: yardmaster-retirement
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: yardmaster-retirement
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  policyName: yardmaster-retirement
  validationActions: [Deny]
{{- end }}
