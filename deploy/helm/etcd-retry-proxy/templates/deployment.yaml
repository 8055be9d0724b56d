{{- $secrets := dict "etcd-client" .Values.etcd.tlsSecret "etcd-password" .Values.etcd.passwordSecret "listener" .Values.listener.tlsSecret "listener-crl" .Values.listener.crlSecret -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "etcd-retry-proxy.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "etcd-retry-proxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "etcd-retry-proxy.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      # The Service's variables would share the prefix of the proxy's own.
      enableServiceLinks: false
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "etcd-retry-proxy.selector" . | nindent 14 }}
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        # Lets that user read the Secrets.
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: etcd-retry-proxy
          {{- $repository := .Values.image.repository }}
          {{- if not $repository }}{{ fail "image.repository is required; docs/deploy.md says how to build the image" }}{{ end }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - etcd-retry-proxy
            - serve
            {{- include "etcd-retry-proxy.flags" . | trim | nindent 12 }}
          ports:
            - name: etcd
              containerPort: 23790
            - name: retry-proxy
              containerPort: 23791
          readinessProbe:
            httpGet:
              path: /readyz
              port: retry-proxy
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /livez
              port: retry-proxy
            initialDelaySeconds: 10
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 4
            terminationGracePeriodSeconds: 5
          lifecycle:
            # New connections keep coming until every node has taken the pod out of the Service.
            preStop:
              sleep:
                seconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: run
              mountPath: /run/etcd-retry-proxy
            - name: state
              mountPath: /var/lib/etcd-retry-proxy
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - name: {{ $name }}
              mountPath: /etc/{{ $name }}
              readOnly: true
            {{- end }}
            {{- end }}
      volumes:
        - name: run
          emptyDir:
            medium: Memory
        - name: state
          emptyDir: {}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote $secret }}
            defaultMode: 0440
        {{- end }}
        {{- end }}
