package main

import (
	"context"
	"encoding/json"
	"os"

	"github.com/open-feature/go-sdk-contrib/providers/ofrep"
	"github.com/open-feature/go-sdk/openfeature"
)

// The details hold the error's code, so the error itself is not needed.
func show[T any](each openfeature.GenericEvaluationDetails[T], _ error) {
	json.NewEncoder(os.Stdout).Encode([]any{each.Value, each.Variant, each.ErrorCode, each.FlagMetadata})
}

func main() {
	url, token, oddKey := os.Args[1], os.Args[2], os.Args[3]
	if err := openfeature.SetProviderAndWait(ofrep.NewProvider(url, ofrep.WithApiKeyAuth(token))); err != nil {
		panic(err)
	}
	client, ctx := openfeature.NewDefaultClient(), context.Background()
	attributes := map[string]any{"side": "a", "plan": map[string]any{"name": "free"}}
	user := openfeature.NewEvaluationContext("go", attributes)
	attributes["eligible"] = []string{"b"}

	show(client.StringValueDetails(ctx, "banner", "default", openfeature.NewEvaluationContext("go", attributes)))
	show(client.BooleanValueDetails(ctx, "dark", false, user))
	show(client.IntValueDetails(ctx, "size", 0, user))
	show(client.StringValueDetails(ctx, oddKey, "default", user))
	show(client.StringValueDetails(ctx, "unknown", "default", user))
	show(client.StringValueDetails(ctx, "checkout", "default", openfeature.EvaluationContext{}))
}
