# The fields of Gateway API v1 that the chart uses, with their limits. The API server refuses any other.
HTTPRoute:
  type: object
  properties:
    parentRefs: &references
      type: array
      items:
        type: object
        required: [name]
        properties: {group: &text {type: string}, kind: *text, name: *text, namespace: *text, sectionName: *text}
    hostnames: &hostnames {type: array, items: {type: string, minLength: 1}}
    rules:
      type: array
      maxItems: 16
      x-kubernetes-validations: [{rule: "self.map(rule, rule.matches.size()).sum() <= 128"}]
      items:
        type: object
        x-kubernetes-validations: [{rule: "!has(self.filters) || self.matches.size() == 1"}]
        properties:
          matches:
            type: array
            maxItems: 64
            items:
              type: object
              properties:
                path:
                  type: object
                  properties: {type: {type: string, enum: [Exact, PathPrefix]}, value: {type: string, pattern: ^/}}
                headers:
                  type: array
                  items: {type: object, required: [name, value], properties: {name: *text, value: *text}}
          filters:
            type: array
            items:
              type: object
              properties:
                type: {type: string, enum: [URLRewrite]}
                urlRewrite:
                  type: object
                  properties:
                    path:
                      type: object
                      properties: {type: {type: string, enum: [ReplacePrefixMatch]}, replacePrefixMatch: *text}
          timeouts:
            type: object
            properties: {request: {type: string, pattern: "^[0-9]{1,5}(h|m|s|ms)$"}}
          backendRefs: &backends
            type: array
            items: {type: object, required: [name, port], properties: {name: *text, port: {type: integer}}}
GRPCRoute:
  type: object
  properties:
    parentRefs: *references
    hostnames: *hostnames
    rules: {type: array, items: {type: object, properties: {backendRefs: *backends}}}
BackendTLSPolicy:
  type: object
  required: [targetRefs, validation]
  properties:
    targetRefs: *references
    validation: {type: object, required: [hostname], properties: {hostname: *text, caCertificateRefs: *references}}
