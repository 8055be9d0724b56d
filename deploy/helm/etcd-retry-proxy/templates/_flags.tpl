{{/* The flags of `serve`, as a YAML list. Whatever it would refuse, and the schema cannot see, fails here. */}}
{{- define "etcd-retry-proxy.flags" -}}
{{- $v := .Values -}}
{{- $flags := list
  (print "--endpoints=" (include "etcd-retry-proxy.endpoints" $v.etcd))
  (print "--listen=" (ternary "http" "https" (empty $v.listener.tlsSecret)) "://0.0.0.0:23790")
  "--metrics-listen=0.0.0.0:23791"
  "--state-dir=/var/lib/etcd-retry-proxy"
  (print "--retry-window=" $v.retryWindow)
  (print "--max-request-bytes=" (include "etcd-retry-proxy.size" (list "maxRequestBytes" $v.maxRequestBytes)))
  (print "--max-held-calls=" (int $v.maxHeldCalls))
  (print "--max-held-bytes=" (include "etcd-retry-proxy.size" (list "maxHeldBytes" $v.maxHeldBytes)))
  (print "--tls-min-version=" $v.tlsMinVersion)
  (print "--log-level=" $v.logLevel)
  "--log-format=json"
-}}

{{- with $v.etcd -}}
  {{- if .tlsSecret -}}
    {{- $flags = concat $flags (list "--cacert=/etc/etcd-client/ca.crt" "--cert=/etc/etcd-client/tls.crt" "--key=/etc/etcd-client/tls.key") -}}
  {{- end -}}
  {{- with .tlsServerName -}}
    {{- $flags = append $flags (print "--tls-server-name=" .) -}}
  {{- end -}}
  {{- with .clusterID -}}
    {{- if regexMatch "^(0x)?0+$" . }}{{ fail "etcd.clusterID is zero, which no cluster has" }}{{ end -}}
    {{- $flags = append $flags (print "--cluster-id=" .) -}}
  {{- end -}}
  {{- if .discover -}}
    {{- $flags = append $flags "--discover" -}}
  {{- end -}}
  {{- if ne (empty .user) (empty .passwordSecret) -}}
    {{- fail "etcd.user and etcd.passwordSecret go together" -}}
  {{- else if .user -}}
    {{- $flags = concat $flags (list (print "--user=" .user) "--password-file=/etc/etcd-password/password") -}}
  {{- end -}}
{{- end -}}

{{- with $v.listener -}}
  {{- if .tlsSecret -}}
    {{- $flags = concat $flags (list "--cert-file=/etc/listener/tls.crt" "--key-file=/etc/listener/tls.key") -}}
  {{- end -}}
  {{- if .allowUnauthenticatedClients -}}
    {{- if or .allowedCN .crlSecret }}{{ fail "listener.allowedCN and listener.crlSecret need client certificates; unset listener.allowUnauthenticatedClients" }}{{ end -}}
    {{- $flags = append $flags "--allow-unauthenticated-clients" -}}
  {{- else if .tlsSecret -}}
    {{- $flags = append $flags "--trusted-ca-file=/etc/listener/ca.crt" -}}
  {{- else -}}
    {{- fail "listener.tlsSecret is required: without client certificates, the Service would open etcd to the network" -}}
  {{- end -}}
  {{- if .crlSecret -}}
    {{- $flags = append $flags "--client-crl-file=/etc/listener-crl/ca.crl" -}}
  {{- end -}}
  {{- range .allowedCN -}}
    {{- $flags = append $flags (print "--allowed-cn=" .) -}}
  {{- end -}}
{{- end -}}

{{- if $v.exactlyOnce -}}
  {{- if regexMatch "^(/*$|/registry(/|$))" (trim $v.receiptPrefix) -}}
    {{- fail "receiptPrefix would mix receipts with data; expected one like /etcd-retry-proxy/" -}}
  {{- end -}}
  {{- $flags = concat $flags (list "--exactly-once" (print "--receipt-prefix=" $v.receiptPrefix)) -}}
{{- end -}}

{{- if $v.moveLeader -}}
  {{- $flags = append $flags "--move-leader" -}}
{{- end -}}

{{- /* The kubelet would expand $(NAME). */ -}}
{{- range $flags }}
- {{ replace "$" "$$" . | toJson }}
{{- end -}}
{{- end -}}

{{- define "etcd-retry-proxy.endpoints" -}}
{{- $urls := list -}}
{{- $byte := "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" -}}
{{- range .endpoints -}}
  {{- $url := trim . | lower | trimSuffix "/" -}}
  {{- $shape := `^https?://([\w-][\w.-]*|\[[0-9a-f:]+\]):([0-9]{1,5})$` -}}
  {{- if not (regexMatch $shape $url) -}}
    {{- fail (printf "etcd.endpoints: entry %d is not one URL like https://etcd-0.etcd:2379" (add1 (len $urls))) -}}
  {{- end -}}
  {{- $host := regexReplaceAll $shape $url "${1}" -}}
  {{- $port := regexReplaceAll $shape $url "${2}" | atoi -}}
  {{- $groups := len (regexFindAll "[0-9a-f]+" $host -1) -}}
  {{- $run := "[0-9a-f]{1,4}(:[0-9a-f]{1,4})*" -}}
  {{- $ipv6 := or
    (and (eq $groups 8) (regexMatch (printf `^\[%s\]$` $run) $host))
    (and (lt $groups 8) (regexMatch (printf `^\[(%s)?::(%s)?\]$` $run $run) $host))
  -}}
  {{- $ipv4 := regexMatch (printf `^%s(\.%s){3}$` $byte $byte) $host -}}
  {{- if and (regexMatch `^(\[.*|[0-9.]+)$` $host) (not $ipv4) (not $ipv6) -}}
    {{- fail (printf "etcd.endpoints: %s has no valid host" $url) -}}
  {{- else if or (lt $port 1) (gt $port 65535) -}}
    {{- fail (printf "etcd.endpoints: %s has a port outside 1 to 65535" $url) -}}
  {{- else if regexMatch `^(localhost|127\.[0-9.]+|0\.0\.0\.0|\[[0:]+1?\])$` $host -}}
    {{- fail (printf "etcd.endpoints: %s is the proxy's own pod, where no etcd runs" $url) -}}
  {{- else if and (hasPrefix "http://" $url) (or $.tlsSecret $.tlsServerName) -}}
    {{- fail (printf "etcd.endpoints: %s is plaintext, but etcd.tlsSecret or etcd.tlsServerName is set" $url) -}}
  {{- end -}}
  {{- $urls = append $urls $url -}}
{{- else -}}
  {{- fail "etcd.endpoints is required; expected a list of URLs like https://etcd-0.etcd:2379" -}}
{{- end -}}
{{- join "," $urls -}}
{{- end -}}

{{/* Takes a setting's name and its value. */}}
{{- define "etcd-retry-proxy.size" -}}
{{- $unit := get (dict "K" 1 "M" 1024 "G" 1048576) (regexFind "[KMG]" (last .)) -}}
{{- if ge (mul (regexFind "[0-9]+" (last .) | atoi) $unit) 2097152 -}}
  {{- fail (print (first .) " must be under 2Gi") -}}
{{- end -}}
{{- last . -}}
{{- end -}}
